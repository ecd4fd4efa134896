"""Moves to the end of the backward pass the weight gradients that are larger than their operands.

The late layers of an image network have large weights and small activations. Their gradients come
first, and would lie in memory all through the early layers, where the activations are widest.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.step import INCOMING, Step

aten = torch.ops.aten

_GAIN = 2  # a gradient waits if it is this many times the size of what is kept in its place


def postpone(step: Step, evaluate: Evaluate) -> Step | None:
    """The reordered step, or None if no gradient is worth moving, or hooks free the gradients."""
    if step.released or sum(call.func is INCOMING for call in step.calls) != 1:
        return None
    unread = {ref.value for ref in step.gradients.values()}
    unread -= {value for call in step.calls for value in call.reads}
    edited = {old for call in step.calls for old, _ in call.writes}

    def waits(call: Call, *results: Value | None) -> bool:
        gradients = [value for value in results if value is not None]
        if call.forward or not gradients or not unread.issuperset(gradients):
            return False
        kept_bytes = sum(evaluate(value.nbytes) for value in call.reads if not value.external)
        return evaluate(gradients[0].nbytes) >= _GAIN * kept_bytes and edited.isdisjoint(call.reads)

    calls: list[Call] = []
    last: list[Call] = []
    for call in step.calls:
        if call.func is aten.mm.default and waits(call, *call.outputs):
            last.append(call)
        elif call.func is aten.convolution_backward.default and waits(call, *call.outputs[1:]):
            (for_input, *others), (x, weight, bias) = call.args[-1], call.outputs
            if for_input:
                calls.append(_only(call, (True, False, False), x, None, None))
            last.append(_only(call, (False, *others), None, weight, bias))
        else:
            calls.append(call)
    return step.with_calls(calls + last) if last else None


def _only(call: Call, mask: tuple[bool, ...], *outputs: Value | None) -> Call:
    return replace(call, args=(*call.args[:-1], mask), outputs=outputs)
