"""Measures workspace at new sizes, without surveying the whole backward pass again.

Most kernels need no workspace at any size. The others are found on the tape, or by calling one
autograd node of each kind on fake tensors, and are then run once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from autoremat.capture.tape.roots import Node
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.cost.costs import Costs
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Call, Layout
from autoremat.ir.operators import traits_of
from autoremat.run.recorded.lower import TapeLowering, kernels_of, workspace_bytes
from autoremat.run.recorded.survey import Survey
from autoremat.solve.problem import Problem

LITTLE_BYTES = 2048  # a workspace of Python numbers wrapped in tensors
_MOST_SAMPLES = 256


@dataclass(frozen=True)
class _Sample:
    node: int
    """Counted from the pass's first node."""
    gradients: tuple[Layout | None, ...]
    kind: int
    """Equal for nodes that ran the same kernels."""


class Resampler:
    """Knows the ops of one step whose workspace cannot be scaled."""

    def __init__(self, lowering: TapeLowering) -> None:
        costs = self._costs = lowering.costs
        scales = functools.cache(functools.partial(_scales, costs))
        calls = {op: lowering.tape.entries[at].call for op, at in lowering.entry_of.items()}
        self.entries = {
            op: lowering.entry_of[op]
            for op, call in calls.items()
            if call in lowering.kernels and not scales(lowering.kernels[call])
        }
        self._sampled: dict[Hashable, Work | None] = {}
        """Earlier samples, since new inputs often leave the shapes in most layers as they were."""
        self._samples: dict[int, _Sample] = {}
        for op, work in lowering.work_of.items():
            kernels = [lowering.kernels[call] for call, _ in work.calls if call in lowering.kernels]
            if work.gradients is not None and not all(map(scales, kernels)):
                node = work.node - lowering.survey.nodes.start
                self._samples[op] = _Sample(node, work.gradients, hash(tuple(kernels)))

    def measured(
        self,
        problem: Problem,
        tape: Tape,
        nodes: Callable[[], Mapping[int, Node]],
        survey: Survey,
        known: Mapping[int, Work],
        limit_bytes: float,
    ) -> Problem:
        """The problem with the workspace of this tape's sizes, and of the `known` ops."""
        works = {**known, **self._works(nodes() if self._samples else {}, survey)}
        calls = {op: tape.entries[index].call for op, index in self.entries.items()}
        forward = {op: Kernel.of(call) for op, call in calls.items()}
        kernels = kernels_of(call for work in set(works.values()) for call, _ in work.calls)
        seen = {op: self._seen_bytes(call, forward[op]) for op, call in calls.items()}
        wanted = [kernel for op, kernel in forward.items() if seen[op] is None]
        wanted += [kernel for kernel in kernels.values() if not kernel.is_simple]
        self._costs.measure(wanted, limit_bytes, timed=False, required=True)

        found = {op: self._costs[kernel].workspace_bytes for op, kernel in forward.items()}
        found |= {op: nbytes for op, nbytes in seen.items() if nbytes is not None}
        found |= {op: workspace_bytes(work, kernels, self._costs) for op, work in works.items()}
        ops = list(problem.ops)
        for op, nbytes in found.items():
            ops[op] = replace(ops[op], workspace_bytes=nbytes)
        return replace(problem, ops=tuple(ops))

    def _seen_bytes(self, call: Call, kernel: Kernel) -> int | None:
        """The workspace of a call that was measured, with its results, just before it ran."""
        costs, unborn = self._costs, replace(kernel, outputs=())
        if costs.knows(kernel) or not costs.knows(unborn) or costs[unborn].guessed:
            return None
        if torch.Tag.dynamic_output_shape in call.func.tags or traits_of(call.func).extension:
            return costs[unborn].workspace_bytes  # made-up data may have given smaller results
        return max(0, costs[unborn].workspace_bytes - sum(x.nbytes for x in call.outputs if x))

    def _works(self, nodes: Mapping[int, Node], survey: Survey) -> dict[int, Work]:
        if len(self._sampled) > _MOST_SAMPLES:
            self._sampled.clear()
        alike, works = self._sampled, {}
        with survey.faking():
            for op, sample in self._samples.items():
                node = nodes[sample.node]
                if (key := (sample.kind, survey.shapes_of(node))) not in alike:
                    alike[key] = survey.sample(node, sample.gradients)
                if (work := alike[key]) is not None:
                    works[op] = work
        return works


def _scales(costs: Costs, kernel: Kernel) -> bool:
    """Also true of the reductions and copies that needed none, which are too many to sample."""
    cost, func = costs[kernel], kernel.func
    modest = costs.knows(kernel) and cost.workspace_bytes <= LITTLE_BYTES and not cost.surplus_bytes
    return costs.scales(kernel) or (modest and not traits_of(func).picks_by_size)
