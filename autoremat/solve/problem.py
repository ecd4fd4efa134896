"""The plain data that costing hands to the solver, and what the solver hands back."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import Literal

Schedule = tuple[int, ...]
"""Indices into `Problem.ops`, in execution order.

Every op occurs at least once, after the ops that make its inputs. An index that occurs again is a
recomputation. `Op.recomputable`, `Op.movable` and `Problem.reruns_from` say what else must hold.
"""


@dataclass(frozen=True, slots=True)
class Op:
    """One kernel. Its tensors are indices into `Problem.tensor_bytes`."""

    name: str
    module: str
    forward: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    workspace_bytes: int = 0
    flops: int = 0
    recomputable: bool = True
    """Whether it may run again."""
    overwrites: tuple[int, ...] = ()
    """Inputs whose memory the first output takes over, if one of them dies at this op."""
    source: str = field(default="", compare=False, repr=False)
    """The user's line, as `file:number`, for messages. Files do not hold it."""
    movable: bool = False
    """Whether its first run may change places with those of the movable ops next to it.

    No first run crosses an op that is not movable, or leaves its own pass.
    """


@dataclass(frozen=True, slots=True)
class Problem:
    """One training step: forward ops first, then backward ops.

    A tensor is one version of one storage, so views are free and exactly one op makes it. It lives
    from an op that makes it to its last use before it is made again. Weights and model inputs are
    outside the budget and do not appear.
    """

    tensor_bytes: tuple[int, ...]
    ops: tuple[Op, ...]
    results: tuple[int, ...]
    """Tensors that outlive the step. Their first copy is never freed or overwritten."""
    reserved_bytes: int = 0
    """Held throughout the step, whatever the schedule."""
    dropped: tuple[int, ...] = ()
    """Tensors that the solver must not keep from the forward pass, if they can be made again."""
    reruns_from: int = 0
    """No op runs again until this many ops have run, and no first run moves across that point."""

    @property
    def turn(self) -> int:
        """The number of forward ops."""
        return bisect_left(self.ops, True, key=lambda op: not op.forward)

    @property
    def outputs(self) -> set[int]:
        """The results that the forward pass makes. The others are gradients."""
        return {t for op in self.ops if op.forward for t in op.outputs}.intersection(self.results)

    def places(self) -> list[range]:
        """For each op, the positions that it may take in the order of first runs."""
        ops = self.ops
        cuts = [
            index
            for index, (before, op) in enumerate(pairwise(ops), start=1)
            if not (before.movable and op.movable and before.forward == op.forward)
            or index == self.reruns_from
        ]
        groups = starmap(range, pairwise([0, *cuts, len(ops)]))
        return [group for group in groups for _ in group]


@dataclass(frozen=True, slots=True)
class Solution:
    """A schedule with the simulator's figures for it."""

    schedule: Schedule
    peak_bytes: int
    extra_seconds: float
    status: Literal["optimal", "feasible", "over budget"]
    """Optimal is proved among all schedules. Over budget comes with the lowest peak found."""
    bound_seconds: float
    """No schedule at all fits the budget and adds less time."""
    solve_seconds: float
