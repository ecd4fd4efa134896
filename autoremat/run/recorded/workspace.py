"""Measures workspace at new sizes, without surveying the whole backward pass again.

Most kernels need no workspace at any size. The others are found on the tape, or by calling one
autograd node of each kind on fake tensors, and are then run once. Some sizes are new at every step,
such as a detector's number of boxes. So a call that needs little takes the figure of a slightly
larger one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoremat.capture.tape.meter import allocation_bytes
from autoremat.capture.tape.roots import Node
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.cost.costs import Costs
from autoremat.cost.kernel import Kernel
from autoremat.cost.lower import Lowering
from autoremat.cost.stretches import kernels_inside, stretch_cost
from autoremat.ir.calls import Call, Layout, leaves
from autoremat.ir.operators import traits_of
from autoremat.run.recorded.survey import Survey
from autoremat.run.recorded.transcript import Transcript
from autoremat.solve.problem import Problem

LITTLE_BYTES = 2048  # a workspace of Python numbers wrapped in tensors
_MOST_SAMPLES = 256
_MOST_DIMENSIONS = 64  # a larger integer argument is a size
_SLIGHT = 1 / 16  # of the step's unplanned peak


@dataclass(frozen=True)
class _Sample:
    node: int
    """Counted from the pass's first node."""
    gradients: tuple[Layout | None, ...]
    kind: int
    """Equal for nodes that ran the same kernels."""


class Workspaces:
    """Knows the ops of one step whose workspace cannot be scaled."""

    def __init__(self, transcript: Transcript, lowering: Lowering, peak_bytes: int) -> None:
        costs = self._costs = lowering.costs
        scales = functools.cache(functools.partial(_scales, costs))
        calls = {op: transcript.tape.entries[at].call for op, at in transcript.entry_of.items()}
        self.entries = {
            op: transcript.entry_of[op]
            for op, call in calls.items()
            if call in lowering.kernels and not scales(lowering.kernels[call])
        }
        self._slight_bytes = _SLIGHT * peak_bytes
        self._largest: dict[int, tuple[Kernel, int]] = {}
        """For an entry that needs little, its largest measured call and all that it allocated."""
        self._sampled: dict[Hashable, Work | None] = {}
        """Earlier samples, since new inputs often leave the shapes in most layers as they were."""
        self._samples: dict[int, _Sample] = {}
        for op, work in transcript.work_of.items():
            kernels = [lowering.kernels[call] for call, _ in work.calls if call in lowering.kernels]
            if work.gradients is not None and not all(map(scales, kernels)):
                node = work.node - transcript.survey.nodes.start
                self._samples[op] = _Sample(node, work.gradients, hash(tuple(kernels)))

    def allocation_bytes(self, entry: int, call: Call, free_bytes: int) -> int | None:
        """What a call is about to allocate, or None if there is no room to find out."""
        found = self._covering_bytes(entry, Kernel.of(call))
        return found or allocation_bytes(call, self._costs, free_bytes)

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
        kernels = kernels_inside(set(works.values()))
        seen = {op: self._seen_bytes(self.entries[op], calls[op], forward[op]) for op in calls}
        wanted = [kernel for op, kernel in forward.items() if seen[op] is None]
        wanted += [kernel for kernel in kernels.values() if not kernel.is_simple]
        self._costs.measure(wanted, limit_bytes, timed=False, required=True)

        found = {op: self._costs[kernel].workspace_bytes for op, kernel in forward.items()}
        found |= {op: nbytes for op, nbytes in seen.items() if nbytes is not None}
        for op, kernel in forward.items():
            if seen[op] is not None or not self._costs[kernel].guessed:
                self._remember(self.entries[op], kernel, found[op] + _made_bytes(calls[op]))
        for op, work in works.items():
            cost = stretch_cost(work, work.makes, kernels, self._costs)
            found[op] = cost.workspace_bytes + work.copied_bytes
        ops = list(problem.ops)
        for op, nbytes in found.items():
            ops[op] = replace(ops[op], workspace_bytes=nbytes)
        return replace(problem, ops=tuple(ops))

    def _seen_bytes(self, entry: int, call: Call, kernel: Kernel) -> int | None:
        """The workspace of a call that was measured, with its results, just before it ran."""
        costs, unborn = self._costs, replace(kernel, outputs=())
        if costs.knows(kernel) or not costs.knows(unborn) or costs[unborn].guessed:
            return self._covering_bytes(entry, kernel)
        if torch.Tag.dynamic_output_shape in call.func.tags or traits_of(call.func).extension:
            return costs[unborn].workspace_bytes  # made-up data may have given smaller results
        return max(0, costs[unborn].workspace_bytes - _made_bytes(call))

    def _covering_bytes(self, entry: int, kernel: Kernel) -> int | None:
        """For a kernel that has not been measured, all that a slightly larger one allocated."""
        larger, nbytes = self._largest.get(entry, (None, 0))
        is_covered = larger and not self._costs.knows(kernel) and _is_within(kernel, larger)
        return nbytes if is_covered else None

    def _remember(self, entry: int, kernel: Kernel, nbytes: int) -> None:
        traits = traits_of(kernel.func)
        if traits.picks_by_size and not traits.extension:
            return
        is_new = entry not in self._largest or not _is_within(kernel, self._largest[entry][0])
        if is_new and nbytes + kernel.moved_bytes <= self._slight_bytes:
            self._largest[entry] = kernel, nbytes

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


def _made_bytes(call: Call) -> int:
    return sum(value.nbytes for value in call.outputs if value)


def _is_within(kernel: Kernel, larger: Kernel) -> bool:
    """Whether the calls differ only in sizes, each of which has shrunk by at most a half."""
    ours, theirs = (list(leaves((each.args, each.kwargs))) for each in (kernel, larger))
    return len(ours) == len(theirs) and all(map(_is_no_larger, ours, theirs))


def _is_no_larger(operand: Any, other: Any) -> bool:
    if type(operand) is int and type(other) is int and other > _MOST_DIMENSIONS:
        return other // 2 <= operand <= other
    if type(operand) is not Layout or type(other) is not Layout:
        return bool(operand == other)
    if operand.dtype != other.dtype or len(operand.shape) != len(other.shape):
        return False
    is_packed = [x.span_bytes == x.numel * x.dtype.itemsize for x in (operand, other)]
    orders = [sorted(range(len(x.shape)), key=x.strides.__getitem__) for x in (operand, other)]
    halves = (n // 2 <= m <= n for m, n in zip(operand.shape, other.shape, strict=True))
    return is_packed[0] == is_packed[1] and orders[0] == orders[1] and all(halves)


def _scales(costs: Costs, kernel: Kernel) -> bool:
    """Whether a kernel's workspace can be scaled to other sizes without measuring it.

    That is assumed of the reductions and copies that needed none, as there are many of them.
    """
    cost, func = costs[kernel], kernel.func
    modest = costs.knows(kernel) and cost.workspace_bytes <= LITTLE_BYTES and not cost.surplus_bytes
    return costs.scales(kernel) or (modest and not traits_of(func).picks_by_size)
