"""Runs eager's own backward pass on fake tensors, from the outputs that get gradients."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.graphs.interpret import FakeRecorder
from autoremat.capture.graphs.outputs import Edge, Seeds, edge
from autoremat.compat import _torch
from autoremat.ir.calls import Ref
from autoremat.ir.step import INCOMING


def trace_backward(
    outputs: Mapping[int, Tensor], seeds: Seeds, inputs: Sequence[Any], recorder: FakeRecorder
) -> tuple[dict[int, Ref], dict[int, int]]:
    """Run the backward pass. Returns each input's gradient by index, and how many calls came before
    it was complete."""
    if not seeds.roots:
        return {}, {}
    wanted = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    completed_at: dict[int, int] = {}

    def complete(index: int, _gradient: Tensor) -> None:
        completed_at[index] = len(recorder.calls)

    for index, tensor in wanted.items():
        tensor.register_hook(functools.partial(complete, index))
    recorder.forward = False
    roots = [outputs[position] for position in sorted(seeds.roots)]
    incoming = [_incoming(recorder, outputs[at], at) for at in sorted(seeds.roots)]
    if seeds.stops:
        _Stops({at: outputs[at] for at in seeds.stops}, recorder).watch(roots)
    with _torch.no_autocast(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(roots, list(wanted.values()), incoming, allow_unused=True)
    pairs = zip(wanted, gradients, strict=True)
    return {index: recorder.ref(x) for index, x in pairs if x is not None}, completed_at


def _incoming(recorder: FakeRecorder, like: Tensor, *args: Any) -> Tensor:
    gradient = torch.empty_like(like)
    recorder.calls[-1] = replace(recorder.calls[-1], func=INCOMING, args=args, kwargs={})
    return gradient


class _Stops:
    """Cuts the backward pass at some outputs.

    Each use of such an output sends it a gradient. These parts are handed over one by one, since
    eager adds them to the caller's own gradient one by one, and another order rounds differently.
    They are copies, which a hook may keep and which no later call overwrites.
    """

    def __init__(self, outputs: Mapping[int, Tensor], recorder: FakeRecorder) -> None:
        self.recorder = recorder
        self.parts: dict[Edge, list[Tensor]] = {edge(x): [] for x in outputs.values()}
        for position, output in outputs.items():
            parts = self.parts[edge(output)]
            output.register_hook(functools.partial(_stop, recorder, position, parts))

    def watch(self, roots: Sequence[Tensor]) -> None:
        pending: list[Any] = list({root.grad_fn for root in roots})
        seen = {None, *pending}
        while pending:
            node = pending.pop()
            links = node.next_functions
            if parts := {n: self.parts[x] for n, x in enumerate(links) if x in self.parts}:
                node.register_hook(functools.partial(_collect, parts))
            children = {child for child, _ in links} - seen
            seen |= children
            pending += children


def _collect(parts: Mapping[int, list[Tensor]], sent: Sequence[Tensor | None], _: Any) -> None:
    for number, collected in parts.items():
        if (gradient := sent[number]) is not None:
            collected.append(gradient.clone())


def _stop(
    recorder: FakeRecorder, position: int, parts: list[Tensor], total: Tensor | None
) -> Tensor | None:
    if total is None:
        return None
    gradient = _incoming(recorder, total, position, *map(recorder.ref, parts))
    parts.clear()
    return gradient
