"""Keeps the outputs that a caller leaves out of its loss from reaching any gradient.

Regions take a gradient for every differentiable output, so an unused one gets zeros. Its part of
the backward pass may turn those into NaN. That part is therefore zeroed where it joins another, and
a gradient that flows from unused outputs alone is delivered as None.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from autoremat.ir.calls import Call, Ref, Value
from autoremat.ir.step import INCOMING, Loop, Step

Origins = dict[Value, frozenset[int]]
"""For each value of the backward pass, the outputs from whose gradients it flows."""


def origins(step: Step) -> Origins:
    return _propagated((call for call in step.calls if not call.forward), {})


def joining(step: Step, found: Origins) -> set[Value]:
    """The values that a call combines with the gradients of other outputs."""
    incoming = {call.makes[0] for call in step.calls if call.func is INCOMING}
    values: set[Value] = set()
    for call in step.calls if len(incoming) > 1 else ():
        every = _union(call.reads, found)
        values.update(value for value in call.reads if (found.get(value) or every) != every)
    return values - incoming


def _propagated(calls: Iterable[Call], found: Origins) -> Origins:
    for call in calls:
        if call.func is INCOMING:
            found[call.makes[0]] = frozenset(call.args)
        elif isinstance(call.func, Loop):
            found |= _through_loop(call, found)
        else:
            found |= dict.fromkeys(call.makes, _union(call.reads, found))
    return found


def _through_loop(call: Call, found: Origins) -> Origins:
    body = call.func.body
    operands = [operand.value if type(operand) is Ref else None for operand in call.args]
    outer: dict[Any, Any] = dict(zip(body.inputs[2:], (*operands, *call.makes), strict=True))
    known = found | {new: found[old] for old, new in call.writes if old in found}
    inside = _propagated(body.calls, {x: known[v] for x, v in outer.items() if v in known})
    writes = (pair for inner in body.calls for pair in inner.writes)
    return {outer[before]: inside[after] for before, after in writes if before in outer}


def _union(values: Iterable[Value], found: Origins) -> frozenset[int]:
    return frozenset().union(*(found.get(value, ()) for value in values))
