"""Measures workspace at new sizes, without surveying the whole backward pass again.

Most kernels need no workspace at any size. The others are found on the tape, or by calling one
autograd node of each kind on fake tensors, and are then run once. Some sizes are new at every step,
such as a detector's number of boxes. So a call that needs little takes the figure of one with
about its sizes.
"""

from __future__ import annotations

import functools
import math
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
_MOST_GROWTH = 2
_SLIGHT = 1 / 16  # of the step's unplanned peak

Sampled = dict[Hashable, Work | None]
"""One model's earlier samples. New inputs often leave the shapes in most layers as they were."""


@dataclass(frozen=True)
class _Sample:
    node: int
    """Counted from the pass's first node."""
    gradients: tuple[Layout | None, ...]
    kind: Hashable
    """Equal for nodes that ran the same kernels, whatever the sizes."""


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
        self._samples: dict[int, _Sample] = {}
        for op, work in transcript.work_of.items():
            kernels = [lowering.kernels[call] for call, _ in work.calls if call in lowering.kernels]
            if work.gradients is not None and not all(map(scales, kernels)):
                node = work.node - transcript.survey.nodes.start
                self._samples[op] = _Sample(node, work.gradients, tuple(map(_sizeless, kernels)))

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
        sampled: Sampled,
        known: Mapping[int, Work],
        limit_bytes: float,
    ) -> Problem:
        """The problem with the workspace of this tape's sizes, and of the `known` ops."""
        works = {**known, **self._works(nodes() if self._samples else {}, survey, sampled)}
        calls = {op: tape.entries[index].call for op, index in self.entries.items()}
        forward = {op: Kernel.of(call) for op, call in calls.items()}
        kernels = kernels_inside(set(works.values()))
        ran = {op: x for op in calls if (x := self._seen_bytes(calls[op], forward[op])) is not None}
        others = (op for op in calls if op not in ran)
        seen = {op: self._covering_bytes(self.entries[op], forward[op]) for op in others} | ran
        wanted = [kernel for op, kernel in forward.items() if seen[op] is None]
        wanted += [kernel for kernel in kernels.values() if not kernel.is_simple]
        self._costs.measure(wanted, limit_bytes, timed=False, required=True)

        found = {op: self._costs[kernel].workspace_bytes for op, kernel in forward.items()}
        found |= {op: nbytes for op, nbytes in seen.items() if nbytes is not None}
        for op, kernel in forward.items():
            if op in ran or (seen[op] is None and not self._costs[kernel].guessed):
                self._remember(self.entries[op], kernel, found[op] + _made_bytes(calls[op]))
        for op, work in works.items():
            cost = stretch_cost(work, work.makes, kernels, self._costs)
            found[op] = cost.workspace_bytes + work.copied_bytes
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
        return max(0, costs[unborn].workspace_bytes - _made_bytes(call))

    def _covering_bytes(self, entry: int, kernel: Kernel) -> int | None:
        """For a kernel that has not been measured, a bound from all that a like one allocated."""
        if entry not in self._largest or self._costs.knows(kernel):
            return None
        known, nbytes = self._largest[entry]
        growth = _growth(kernel, known)
        if growth > (1 if traits_of(kernel.func).picks_by_size else _MOST_GROWTH):
            return None
        return int(nbytes * growth) if nbytes * growth <= self._slight_bytes else None

    def _remember(self, entry: int, kernel: Kernel, nbytes: int) -> None:
        is_slight = nbytes + kernel.moved_bytes <= self._slight_bytes
        if not (is_slight and traits_of(kernel.func).grows_with_size):
            return
        if entry not in self._largest or _growth(kernel, self._largest[entry][0]) > 1:
            self._largest[entry] = kernel, nbytes

    def _works(self, nodes: Mapping[int, Node], survey: Survey, known: Sampled) -> dict[int, Work]:
        if len(known) > _MOST_SAMPLES:
            known.clear()
        works = {}
        for op, sample in self._samples.items():
            node = nodes[sample.node]
            if (key := (sample.kind, survey.shapes_of(node))) not in known:
                with survey.faking():
                    known[key] = survey.sample(node, sample.gradients)
            if (work := known[key]) is not None:
                works[op] = work
        return works


def _made_bytes(call: Call) -> int:
    return sum(value.nbytes for value in call.outputs if value)


def _growth(kernel: Kernel, known: Kernel) -> float:
    """The product of the factors by which sizes have grown from the `known` call's.

    It is infinite unless the calls differ only in sizes, none of which has shrunk below a half.
    """
    ours, theirs = (list(leaves((each.args, each.kwargs))) for each in (kernel, known))
    return math.prod(map(_operand_growth, ours, theirs)) if len(ours) == len(theirs) else math.inf


def _operand_growth(operand: Any, known: Any) -> float:
    if operand == known:
        return 1
    if type(operand) is int and type(known) is int and known > _MOST_DIMENSIONS:
        return _size_growth(operand, known)
    if type(operand) is not Layout or type(known) is not Layout or _kind(operand) != _kind(known):
        return math.inf
    return math.prod(map(_size_growth, operand.shape, known.shape))


def _size_growth(size: int, known: int) -> float:
    if size <= known:
        return 1 if size >= known // 2 else math.inf
    return size / known if known > 1 else math.inf


def _sizeless(kernel: Kernel) -> Hashable:
    return kernel.func, *map(_kind, kernel.operands), *(x and _kind(x) for x in kernel.outputs)


def _kind(x: Layout) -> Hashable:
    """Its type, the order of its dimensions in memory, and whether they leave no gaps."""
    order = sorted(range(len(x.shape)), key=x.strides.__getitem__)
    return x.dtype, tuple(order), x.span_bytes == x.numel * x.dtype.itemsize


def _scales(costs: Costs, kernel: Kernel) -> bool:
    """Whether a kernel's workspace can be scaled to other sizes without measuring it.

    That is assumed of the reductions and copies that needed none, as there are many of them.
    """
    cost, func = costs[kernel], kernel.func
    modest = costs.knows(kernel) and cost.workspace_bytes <= LITTLE_BYTES and not cost.surplus_bytes
    return costs.scales(kernel) or (modest and not traits_of(func).picks_by_size)
