"""The plain data that costing hands to the solver, and what the solver hands back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Schedule = tuple[int, ...]
"""Indices into `Problem.ops`, in execution order.

Every op runs for the first time in its original order. An index that occurs again is a
recomputation, which never happens before the forward pass is complete.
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
    """Whether a forward op may run again. Backward ops never do."""
    overwrites: tuple[int, ...] = ()
    """Inputs whose memory the first output takes over, if one of them dies at this op."""
    source: str = field(default="", compare=False, repr=False)
    """The user's line, as `file:number`, for messages. Files do not hold it."""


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

    @property
    def outputs(self) -> set[int]:
        """The results that the forward pass makes. The others are gradients."""
        return {t for op in self.ops if op.forward for t in op.outputs}.intersection(self.results)


@dataclass(frozen=True, slots=True)
class Solution:
    """A schedule with the simulator's figures for it."""

    schedule: Schedule
    peak_bytes: int
    extra_seconds: float
    status: Literal["optimal", "feasible", "over budget"]
    """Optimal holds only of the space searched. Over budget comes with the lowest peak found."""
    bound_seconds: float
    """No schedule in the space searched fits the budget and adds less time."""
    solve_seconds: float
