"""From Dynamo's graph to the ATen calls of its forward and backward, on fake tensors.

The backward is eager autograd's own, so kernels, and the order in which gradients add up, are
eager's too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from autoremat import _dynamo, _torch
from autoremat.capture.channels_last import channels_last, means_the_same
from autoremat.capture.interpret import FakeRecorder, handle_of, run_forward, stand_in
from autoremat.capture.ir import Ref, plain
from autoremat.capture.labels import input_names
from autoremat.capture.lifetimes import Lifetimes
from autoremat.capture.step import INCOMING, Step
from autoremat.capture.tokens import by_token
from autoremat.errors import Untraceable
from autoremat.planner import require_plannable


@dataclass(frozen=True)
class Joint:
    """A step as traced, with the lifetimes that eager gives its storages."""

    step: Step
    lifetimes: Lifetimes
    rearranged: Step
    """The same step, or one that differs from it by rounding, and splits or runs better."""


def trace_joint(
    module: fx.GraphModule, inputs: Sequence[Any], loss_only: bool = False, relayout: bool = False
) -> Joint:
    """For a Dynamo backend to call. Raises `Untraceable`.

    With `loss_only`, a scalar output is taken to be the only one from which gradients will flow.
    With `relayout`, the rearranged step may keep its images channels-last.
    """
    require_plannable(len(module.graph.nodes))
    step, lifetimes = _trace(module, inputs, loss_only)
    tokenwise = by_token(module)
    rearranged = _trace(tokenwise, inputs, loss_only)[0] if tokenwise else step
    if relayout and (relaid := channels_last(tokenwise or module)):
        with contextlib.suppress(RuntimeError, ValueError):  # a view that needs eager's strides
            changed, _ = _trace(relaid, inputs, loss_only)
            rearranged = changed if means_the_same(changed, rearranged) else rearranged
    return Joint(step, lifetimes, rearranged)


def _trace(
    module: fx.GraphModule, inputs: Sequence[Any], loss_only: bool
) -> tuple[Step, Lifetimes]:
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta["example_value"] for node in placeholders]
    recorder = FakeRecorder()
    with _dynamo.fake_mode():
        fakes = [stand_in(example, real) for example, real in zip(examples, inputs, strict=True)]
        handles = tuple(handle_of(fake, recorder) for fake in fakes)
        with recorder:
            outputs = run_forward(module, fakes, recorder)
            refs = tuple(recorder.ref(x) if isinstance(x, Tensor) else plain(x) for x in outputs)
            turn = len(recorder.calls)
            differentiable = _differentiable(outputs, recorder)
            scalars = {i: x for i, x in differentiable.items() if x.dim() == 0}
            roots = scalars if loss_only and len(scalars) == 1 else differentiable
            gradients = _backward(roots, fakes, recorder)
            freed_at = dict(recorder.freed_at)
    pairs = zip(handles, inputs, strict=True)
    step = Step(
        inputs=handles,
        input_names=input_names(placeholders),
        calls=tuple(recorder.calls),
        outputs=refs,
        gradients=gradients,
        bystanders=tuple(index for index in differentiable if index not in roots),
        constants=recorder.constants,
        parameters=frozenset(value for value, real in pairs if isinstance(real, nn.Parameter)),
        saved=frozenset(value for call in recorder.calls[turn:] for value in call.reads),
    )
    _require_known_externals(step)
    return step, Lifetimes.of(step, freed_at, recorder.checkpoints)


def _require_known_externals(step: Step) -> None:
    known = {*step.inputs, *step.constants}
    for call in step.calls:
        if any(value.external and value not in known for value in call.reads):
            raise Untraceable(f"{call.func} reads a tensor that is no input of the graph")
        if any(isinstance(x, torch.Generator) for x in (*call.args, *call.kwargs.values())):
            raise Untraceable("it draws from a generator of its own")
        known.update(call.makes)


def _differentiable(outputs: Sequence[Any], recorder: FakeRecorder) -> dict[int, Tensor]:
    found = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad}
    if any(recorder.ref(output).value.external for output in found.values()):
        raise Untraceable("it returns a differentiable input, or a view of one")
    return found


def _backward(roots: dict[int, Tensor], fakes: list[Any], recorder: FakeRecorder) -> dict[int, Ref]:
    wanted = {i: x for i, x in enumerate(fakes) if isinstance(x, Tensor) and x.requires_grad}
    if not roots:
        return {}
    recorder.forward = False
    incoming = []
    for index, root in roots.items():
        incoming.append(torch.empty_like(root))
        recorder.calls[-1] = replace(recorder.calls[-1], func=INCOMING, args=(index,), kwargs={})
    with _torch.no_autocast(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(
            list(roots.values()), list(wanted.values()), incoming, allow_unused=True
        )
    pairs = zip(wanted, gradients, strict=True)
    return {index: recorder.ref(gradient) for index, gradient in pairs if gradient is not None}
