"""Which calls can write their result over an input that is not needed again, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autoremat.compat._torch import schema
from autoremat.ir.calls import Call, Ref, Value

aten = torch.ops.aten

# Each reads an element before it writes that element, and has an `out=` form that makes no copy.
# They are listed by hand because many `out=` forms are generated, and compute out of place first.
_OUT_FORMS = {
    getattr(aten, name).default: getattr(aten, name).out
    for name in ("cos", "erf", "exp", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "log",
                 "neg", "reciprocal", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh", "clamp")
} | {
    getattr(aten, name).default: getattr(aten, name).grad_input
    for name in ("elu_backward", "gelu_backward", "hardsigmoid_backward", "hardtanh_backward",
                 "leaky_relu_backward", "sigmoid_backward", "silu_backward", "softplus_backward",
                 "tanh_backward", "threshold_backward")
} | {
    aten.add.Tensor: aten.add.out,
    aten.sub.Tensor: aten.sub.out,
    aten.mul.Tensor: aten.mul.out,
    aten.div.Tensor: aten.div.out,
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Scalar_out,
    aten.where.self: aten.where.self_out,
}  # fmt: skip

# These finish reducing a row before they write to it, provided that the row is the last dimension.
# Each comes with the position of its `dim` argument.
_ROW_FORMS = {
    aten._softmax.default: (aten._softmax.out, 1),
    aten._log_softmax.default: (aten._log_softmax.out, 1),
    aten._softmax_backward_data.default: (aten._softmax_backward_data.out, 2),
    aten._log_softmax_backward_data.default: (aten._log_softmax_backward_data.out, 2),
}

# These have no such `out=` form, and can overwrite only their first argument.
_IN_PLACE_FORMS = {
    aten.add.Scalar: aten.add_.Scalar,
    aten.div.Scalar: aten.div_.Scalar,
    aten.hardtanh.default: aten.hardtanh_.default,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
    aten.mul.Scalar: aten.mul_.Tensor,  # `mul_.Scalar` rounds otherwise in half precision
    aten.relu.default: aten.relu_.default,
}


def overwritable(call: Call) -> list[Value]:
    """The inputs whose storage can become that of the call's first result."""
    if call.writes:
        return [before for before, _ in call.writes if not before.external][:1]
    if call.func in _OUT_FORMS or is_softmax_of_rows(call.func, call.args):
        candidates = call.reads
    elif call.func in _IN_PLACE_FORMS:
        candidates = call.reads[:1]
    else:
        return []
    (result,) = call.makes
    return [
        value
        for value in candidates
        if not value.external
        and value.nbytes == result.nbytes
        and all(ref.layout == result.layout for ref in call.refs if ref.value is value)
    ]


def overwriting(call: Call, target: Value) -> tuple[Any, dict[str, Any]]:
    """The operator and keyword arguments with which `call` writes its result over `target`."""
    if call.func in _IN_PLACE_FORMS:
        return _IN_PLACE_FORMS[call.func], call.kwargs
    func = _OUT_FORMS.get(call.func) or _ROW_FORMS[call.func][0]
    name = schema(func).arguments[-1].name
    return func, call.kwargs | {name: Ref(target, call.makes[0].layout)}


def is_softmax_of_rows(func: Any, args: Sequence[Any]) -> bool:
    """Whether this is a softmax along the last dimension, or the gradient of one."""
    if func not in _ROW_FORMS:
        return False
    rank = len(getattr(args[0], "layout", args[0]).shape)  # of a `Ref`, or of a `Layout`
    return rank > 0 and args[_ROW_FORMS[func][1]] in (-1, rank - 1)
