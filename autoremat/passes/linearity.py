"""Proves that backward calls are linear in a gradient, so that it can be factored out of them.

Autograd's own formulas are linear. A custom backward need not be: it may clip its gradient, or add
a term to it. So the proof goes by the operators that run, and one that is not listed fails it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from autoremat.compat._torch import OpOverload
from autoremat.ir.build import fills
from autoremat.ir.calls import Call, Ref, Value, leaves

Choices = tuple[tuple[int, ...], ...]


def _table(*rows: tuple[Choices, str]) -> dict[str, Choices]:
    return {name: choices for choices, names in rows for name in names.split()}


# Each choice lists the arguments in which an operator is linear together, the others held fixed.
# In-place forms are found under the same name.
_LINEAR_IN = _table(
    (((0,),), "_to_copy cat clone cumsum div flip gather index index_select mean neg stack sum"),
    (((0,),), "_log_softmax_backward_data _softmax_backward_data embedding_dense_backward"),
    (((0,),), "convolution_backward native_dropout_backward native_layer_norm_backward"),
    (((0,),), "elu_backward gelu_backward hardsigmoid_backward hardswish_backward"),
    (((0,),), "hardtanh_backward leaky_relu_backward logit_backward mish_backward"),
    (((0,),), "sigmoid_backward silu_backward softplus_backward tanh_backward threshold_backward"),
    (((0,),), "huber_loss_backward mse_loss_backward smooth_l1_loss_backward"),
    (((0,),), "nll_loss_backward nll_loss2d_backward select_backward slice_backward zero"),
    (((0,), (1,)), "bmm mm mul"),
    (((0, 1),), "add copy fill rsub sub"),
    (((0, 2),), "index_put masked_fill"),
    (((1, 2),), "where"),
    (((0, 3),), "index_add scatter scatter_add"),
)
_OTHER_MEANINGS = "rounding_mode", "reduce"  # keywords of `div` and `scatter`

_FILLED_WITH = {"fill": 1, "full": 1, "scalar_tensor": 0}
"""Where an operator is told the value of every element."""

# Unscaled gradients would underflow in the narrower types, which is why loss scaling exists.
_SCALE_FREE = torch.float64, torch.float32, torch.bfloat16


def proportional(
    calls: Iterable[Call], gradient: Value, makers: Mapping[Value, Call]
) -> set[Value] | None:
    """The values that depend on `gradient`, if each is proved to scale with it."""
    scaling = {gradient}
    for call in calls:
        if not scaling.isdisjoint(call.reads):
            if not _is_linear(call, scaling, makers):
                return None
            scaling.update(call.makes)
    return scaling if all(value.layout.dtype in _SCALE_FREE for value in scaling) else None


def linear_arguments(call: Call) -> Choices:
    """Each choice of positions in `call.args` such that scaling those scales the results."""
    if any(call.kwargs.get(name) is not None for name in _OTHER_MEANINGS):
        return ()
    if any(type(x) is Ref for x in leaves(tuple(call.kwargs.values()))):
        return ()
    name = _name(call)
    choices = _LINEAR_IN.get(name, ())
    return (*choices, (1,)) if name == "copy" and fills(call.args[0]) else choices


def _is_linear(call: Call, scaling: set[Value], makers: Mapping[Value, Call]) -> bool:
    def scales(operand: Any) -> bool:
        return type(operand) is Ref and operand.value in scaling

    dependent = {at for at, arg in enumerate(call.args) if any(map(scales, leaves(arg)))}
    # What a write leaves untouched must scale too, or be zero.
    untouched = [call.args[0]] if call.writes and not fills(call.args[0]) else []
    return any(
        dependent.issubset(choice)
        and all(
            scales(x) or is_zero(x, makers)
            for x in leaves([*untouched, *(call.args[at] for at in choice)])
        )
        for choice in linear_arguments(call)
    )


def is_zero(operand: Any, makers: Mapping[Value, Call]) -> bool:
    """Whether an argument is known to be zero throughout."""
    if type(operand) is not Ref:
        return operand == 0
    maker = makers.get(operand.value)
    if maker is None or (maker.writes and not fills(maker.args[0])):
        return False
    name = _name(maker)
    if name in _FILLED_WITH:
        return is_zero(maker.args[_FILLED_WITH[name]], makers)
    return name in ("zero", "zeros")


def _name(call: Call) -> str:
    known = isinstance(call.func, OpOverload) and call.func.namespace == "aten"
    return call.func.overloadpacket.__name__.removesuffix("_") if known else ""
