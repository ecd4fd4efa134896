"""Passes that shorten lifetimes and leave every result as it was, bit for bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from autoremat.errors import Untraceable
from autoremat.ir import operators
from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value
from autoremat.ir.step import EXPECT, INCOMING, Step, needed_for
from autoremat.passes.nonempty import assume_nonempty

aten = torch.ops.aten

_LOOKAHEAD = 4  # about one autograd node: further ahead, a saved tensor may not be at hand


def tidy(step: Step, evaluate: Evaluate) -> Step:
    step = _own_gradients(_without_templates(assume_nonempty(step, evaluate)))
    return free_early(without_dead_calls(step), evaluate)


def without_dead_calls(step: Step) -> Step:
    """Drop the calls whose results nothing uses, and the branch checks, which run apart."""
    wanted = set(step.results)
    kept = []
    for call in reversed(step.calls):
        if call.func is not EXPECT and (has_effect(call) or not wanted.isdisjoint(call.makes)):
            wanted.update(call.reads)
            kept.append(call)
    return step.with_calls(reversed(kept))


def has_effect(call: Call) -> bool:
    """Whether a call matters beyond the values that it makes, and so must keep its place."""
    return (
        call.func is INCOMING
        or not call.makes
        or operators.is_random(call)
        or any(before.external for before, _ in call.writes)
    )


def deciding(step: Step, conditions: Iterable[Ref]) -> list[Call]:
    """The calls that compute the conditions of branches, to be run ahead of the step."""
    calls = needed_for(step.calls, [condition.value for condition in conditions])
    if any(map(has_effect, calls)):
        raise Untraceable("it branches on random data, or on data that it changes")
    return calls


def _without_templates(step: Step) -> Step:
    """Allocate by layout, so that `zeros_like(x)` does not keep `x` alive."""
    calls: list[Call] = []
    for call in step.calls:
        if call.func not in operators.ALLOCATES_LIKE:
            calls.append(call)
            continue
        fill, (value,) = operators.ALLOCATES_LIKE[call.func], call.makes
        if fill is None:
            Builder(calls, call).empty(value)
        else:
            fill = operators.argument(call, fill) if isinstance(fill, str) else fill
            Builder(calls, call).full(value.layout, fill, after=value)
    return step.with_calls(calls)


def _own_gradients(step: Step) -> Step:
    """Make the copies that autograd would make of gradients it cannot adopt, so that they count."""
    shared = {
        value
        for call in step.calls
        if call.forward or call.func is INCOMING
        for value in call.makes
    }
    makers = {value: call for call in step.calls for value in call.makes}
    copies: dict[Call, list[Call]] = {}
    gradients = dict(step.gradients)
    for index, gradient in step.gradients.items():
        weight, value = step.inputs[index], gradient.value
        assert isinstance(weight, Value)
        adopted = weight not in step.parameters or weight.layout.agrees_with(
            gradient.layout.strides
        )
        if value in shared or value.external or not adopted:
            maker = (
                makers[value] if value in makers and not makers[value].forward else step.calls[-1]
            )
            build = Builder(copies.setdefault(maker, []), maker)
            layout = weight.layout
            if weight not in step.parameters:
                layout = Layout.contiguous(layout.shape, layout)
            gradients[index] = build.write(aten.copy_.default, build.empty(layout), gradient)
        else:
            shared.add(value)
    calls = [each for call in step.calls for each in (call, *copies.get(call, ()))]
    return replace(step, calls=tuple(calls), gradients=gradients)


def free_early(step: Step, evaluate: Evaluate) -> Step:
    """Among neighbouring backward calls, run first one that frees more than it allocates.

    Above all this puts a weight's gradient, which is the last reader of the layer's input, ahead
    of the input's gradient.
    """
    done = [call for call in step.calls if call.forward]
    pending = list(reversed(step.calls[len(done) :]))
    readers = Counter(value for call in pending for value in call.reads)
    readers.update(step.results)

    def nbytes(values: Iterable[Value]) -> int:
        return sum(evaluate(value.nbytes) for value in values if not value.external)

    def frees(call: Call) -> bool:
        return nbytes(v for v in call.reads if readers[v] == 1) > nbytes(call.makes)

    while pending:
        chosen, unmade = pending[-1], set[Value]()
        for call in pending[: -_LOOKAHEAD - 1 : -1]:
            if has_effect(call):
                break
            if unmade.isdisjoint(call.reads) and frees(call):
                chosen = call
                break
            unmade.update(call.makes)
        del pending[pending.index(chosen, -_LOOKAHEAD)]
        readers.subtract(chosen.reads)
        done.append(chosen)
    return step.with_calls(done)
