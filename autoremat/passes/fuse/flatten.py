"""Keeps activations as matrices between two products, which spares the host a view at each.

A linear layer multiplies a `(batch * tokens, width)` matrix, and the model goes on with a
`(batch, tokens, width)` view of the result. Calls that treat every row alike can take either.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from autoremat.compat._torch import OpOverload
from autoremat.ir.calls import Call, Layout, Ref, Value, map_operands
from autoremat.ir.operators import traits_of
from autoremat.ir.step import Step, substituted

aten = torch.ops.aten

# Elementwise too, though PyTorch does not tag them so. Dropout draws the same mask in any shape.
_ELEMENTWISE = (
    *(aten._to_copy, aten.gelu, aten.gelu_backward),
    *(aten.native_dropout, aten.native_dropout_backward),
)
# With the position of the argument that gives the normalized shape.
_NORMS = {
    aten.native_layer_norm: 1,
    aten.native_layer_norm_backward: 2,
    aten._fused_rms_norm: 1,
    aten._fused_rms_norm_backward: 2,
}


def flattened(step: Step) -> Step:
    """Only on CUDA, since on a CPU the host's time does not show beside the kernels'."""
    fixed = {old for call in step.calls for old, _ in call.writes}.union(step.results)
    matrices: dict[Value, Value] = {}
    calls = []
    for original in step.calls:
        untouched = matrices.keys().isdisjoint(original.reads)
        call = original if untouched else substituted(original, matrices)
        made = [value for value in call.makes if len(value.layout.shape) > 2]
        if fixed.isdisjoint(made) and _treats_rows_alike(call) and _gains(call):
            matrices |= {value: replace(value, layout=_as_matrix(value.layout)) for value in made}
            args, kwargs = map_operands(_operand, (call.args, call.kwargs))
            call = substituted(replace(call, args=args, kwargs=kwargs), matrices)
        calls.append(call)
    return step.with_calls(calls)


def _treats_rows_alike(call: Call) -> bool:
    if not isinstance(call.func, OpOverload) or call.writes or "memory_format" in call.kwargs:
        return False
    if (packet := call.func.overloadpacket) in _NORMS:
        return len(call.args[_NORMS[packet]]) == 1
    return packet in _ELEMENTWISE or traits_of(call.func).pointwise


def _gains(call: Call) -> bool:
    """Whether it reads a view of a matrix, and all its tensors are vectors or have those rows."""
    views = (x for x in call.refs if len(x.layout.shape) > 2)
    view = next((x.layout for x in views if _as_matrix(x.layout) == x.value.layout), None)
    if view is None or view.device.type != "cuda":
        return False
    layouts = [ref.layout for ref in call.refs] + [value.layout for value in call.makes]
    return all(
        len(x.shape) < 2 or (x.shape[:-1] == view.shape[:-1] and x.is_contiguous) for x in layouts
    )


def _operand(operand: Any) -> Any:
    return Ref(operand.value, _as_matrix(operand.layout)) if type(operand) is Ref else operand


def _as_matrix(layout: Layout) -> Layout:
    if len(layout.shape) < 2:
        return layout
    *leading, width = layout.shape
    return layout._replace(shape=(math.prod(leading), width), strides=(width, 1))
