"""From Dynamo's graph to the ATen calls of its forward and backward, on fake tensors.

The backward is eager autograd's own, so kernels, and the order in which gradients add up, are
eager's too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from autoremat.capture.graphs.backward import trace_backward
from autoremat.capture.graphs.channels_last import channels_last, means_the_same
from autoremat.capture.graphs.interpret import FakeRecorder, handle_of, run_forward, stand_in
from autoremat.capture.graphs.labels import input_names
from autoremat.capture.graphs.lifetimes import Lifetimes
from autoremat.capture.graphs.outputs import Outputs, Seeds
from autoremat.capture.graphs.tokens import by_token
from autoremat.compat import _autograd, _torch
from autoremat.errors import Untraceable
from autoremat.ir.calls import Value, plain
from autoremat.ir.step import INCOMING, Step, evaluator
from autoremat.solve.limits import require_plannable


@dataclass(frozen=True)
class Joint:
    """A step as traced, with the lifetimes that eager gives its storages."""

    step: Step
    lifetimes: Lifetimes
    rearranged: Step
    """The same step, or one that differs from it by rounding, and splits or runs better."""
    outputs: Outputs
    seeds: Seeds
    guards: tuple[sympy.Basic, ...] = ()
    """What the trace assumed of the sizes, if it was made too late for Dynamo to check that."""

    def holds_at(self, sizes: Mapping[sympy.Symbol, int]) -> bool:
        return _hold(self.guards, tuple(sizes.items()))

    def backward_only(self) -> Joint:
        """The step without outputs, for a forward pass that runs a second time."""
        step, rearranged = (replace(each, outputs=()) for each in (self.step, self.rearranged))
        return replace(self, step=step, rearranged=rearranged)

    def letting_go(self, positions: Collection[int]) -> Joint:
        """The step for a caller who drops these outputs before the backward pass."""
        unheld = frozenset(positions)
        step, rearranged = (replace(x, unheld=unheld) for x in (self.step, self.rearranged))
        return replace(self, step=step, rearranged=rearranged) if unheld else self

    def releasing(self, indices: Collection[int]) -> Joint:
        """The step for a caller whose hooks free the gradients of these inputs."""
        if not (released := frozenset(indices).intersection(self.step.gradients)):
            return self
        step, rearranged = (replace(x, released=released) for x in (self.step, self.rearranged))
        lifetimes = self.lifetimes.releasing(step)
        return replace(self, step=step, rearranged=rearranged, lifetimes=lifetimes)


@functools.lru_cache(maxsize=256)
def _hold(guards: tuple[sympy.Basic, ...], sizes: tuple[tuple[sympy.Symbol, int], ...]) -> bool:
    given = dict(sizes)
    return all(map(evaluator(given), (x for x in guards if x.free_symbols <= given.keys())))


Choose = Callable[[Outputs], Seeds]


def trace_joint(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    choose: Choose = Outputs.every,
    relayout: bool = False,
    swapped: Sequence[int] = (),
) -> Joint:
    """Traces a graph of Dynamo's, under the present grad mode and autocast. Raises `Untraceable`.

    `choose` says which outputs get gradients. With `relayout`, the rearranged step may keep its
    images channels-last. The `swapped` inputs get new `.data` between forward and backward, which
    the step takes as further inputs.
    """
    require_plannable(len(module.graph.nodes))
    joint = _trace(module, inputs, choose, swapped)

    def alike(changed: fx.GraphModule) -> Step:
        return _trace(changed, inputs, lambda _: joint.seeds, swapped).step

    tokenwise = by_token(module)
    rearranged = alike(tokenwise) if tokenwise else joint.step
    if not _stops_hold(rearranged, joint.outputs):
        tokenwise, rearranged = None, joint.step
    if relayout and (relaid := channels_last(tokenwise or module)):
        with contextlib.suppress(RuntimeError, ValueError):  # a view that needs eager's strides
            changed = alike(relaid)
            rearranged = changed if means_the_same(changed, rearranged) else rearranged
    return replace(joint, rearranged=rearranged, guards=_autograd.late_guards(_fake_mode(module)))


def _stops_hold(step: Step, outputs: Outputs) -> bool:
    """Whether each output at which backward stops gets as many gradients as the original code has
    uses of it, as autograd expects."""
    stops = (call.args for call in step.calls if call.func is INCOMING)
    return all(len(parts) <= outputs.uses[position] for position, *parts in stops if parts)


def _trace(
    module: fx.GraphModule, inputs: Sequence[Any], choose: Choose, swapped: Sequence[int]
) -> Joint:
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta["example_value"] for node in placeholders]
    recorder = FakeRecorder()
    with _torch.only_subclass_functions(), _fake_mode(module):
        fakes = [stand_in(example, real) for example, real in zip(examples, inputs, strict=True)]
        new_data = {index: stand_in(examples[index], inputs[index]).detach() for index in swapped}
        handles = tuple(handle_of(fake, recorder) for fake in (*fakes, *new_data.values()))
        with recorder:
            results = run_forward(module, fakes, recorder)
            refs = tuple(recorder.ref(x) if isinstance(x, Tensor) else plain(x) for x in results)
            turn = len(recorder.calls)
            differentiable = _differentiable(results, recorder)
            outputs = Outputs.of(results, fakes)
            seeds = choose(outputs)
            for index, data in new_data.items():
                fakes[index].data = data
            gradients, completed_at = trace_backward(differentiable, seeds, fakes, recorder)
            freed_at = dict(recorder.freed_at)
    pairs = zip(handles, (*inputs, *(inputs[index] for index in swapped)), strict=True)
    names = input_names(placeholders)
    saved = (value for call in recorder.calls[turn:] for value in call.reads)
    step = Step(
        inputs=handles,
        input_names=(*names, *(f"{names[index]}_now" for index in swapped)),
        calls=tuple(recorder.calls),
        outputs=refs,
        gradients=gradients,
        bystanders=tuple(index for index in differentiable if index not in seeds.roots),
        constants=recorder.constants,
        parameters=frozenset(value for value, real in pairs if isinstance(real, nn.Parameter)),
        # With no backward pass nothing is recomputed, and no input needs a protective copy.
        saved=frozenset(saved if seeds.roots else (x for x in handles if isinstance(x, Value))),
    )
    _require_known_externals(step)
    lifetimes = Lifetimes.of(step, freed_at, recorder.checkpoints, completed_at)
    return Joint(step, lifetimes, step, outputs, seeds)


def _fake_mode(module: fx.GraphModule) -> _torch.FakeTensorMode:
    """The fake mode of Dynamo's trace, which knows the symbolic sizes."""
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    return next(x.fake_mode for x in examples if isinstance(x, _torch.FakeTensor))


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
    if any(output.is_leaf for output in found.values()):
        raise Untraceable("it returns a leaf that it made require a gradient")
    return found
