"""Sorts the torch functions that need special treatment on a deferred tensor.

Some read only its shape, some copy its values out, and some are about its gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.compat import _fsdp, _torch

Function = Callable[..., Any]

_COMPUTED_PROPERTIES: dict[str, Function] = {
    "T": lambda x: x.permute(*reversed(range(x.dim()))),
    "H": lambda x: x.t(),
    "mT": lambda x: x.transpose(-2, -1),
    "mH": lambda x: x.transpose(-2, -1),
    "data": lambda x: x.detach(),
    "real": lambda x: x,
}
_DESCRIPTIONS = {
    "__dir__", "__hash__", "__len__", "_is_view", "_is_zerotensor", "dense_dim", "dim",
    "dim_order", "element_size", "get_device", "has_names", "is_complex", "is_conj",
    "is_contiguous", "is_distributed", "is_floating_point", "is_inference", "is_neg",
    "is_same_size", "is_signed", "ndimension", "nelement", "numel", "result_type", "size",
    "storage_offset", "stride",
}  # fmt: skip
_LIKE_THE_FIRST = {
    "empty_like", "full_like", "new_empty", "new_empty_strided", "new_full", "new_ones",
    "new_tensor", "new_zeros", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like",
}  # fmt: skip
_LIKE_THE_OTHER = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_COPY_VALUES_OUT = {
    "__bool__", "__float__", "__format__", "__index__", "__int__", "__repr__", "cpu", "item",
    "multinomial", "to", "tolist",
}  # fmt: skip
_CHANGE_THE_OBJECT = {
    "__delete__", "__set__", "as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_",
    "set_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_",
}  # fmt: skip
_COPYING_FORMS: dict[str, Any] = {
    **dict.fromkeys(("add_", "__iadd__"), Tensor.add),
    **dict.fromkeys(("sub_", "__isub__"), Tensor.sub),
    **dict.fromkeys(("mul_", "__imul__"), Tensor.mul),
    **dict.fromkeys(("div_", "__idiv__", "__itruediv__"), Tensor.div),
    "masked_fill_": Tensor.masked_fill,
}
_BACKWARDS = Tensor.backward, torch.autograd.backward
_ON_GRADIENTS = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, *_BACKWARDS}


def spelled_out(func: Any) -> Function | None:
    """The method calls behind a property such as `T`, or behind views of several tensors."""
    if func is torch.broadcast_tensors:
        return lambda *xs: tuple(
            x.expand(torch.broadcast_shapes(*(y.shape for y in xs))) for x in xs
        )
    return _COMPUTED_PROPERTIES.get(func.__self__.__name__) if _is_getter(func) else None


def copying_form(func: Function) -> Function | None:
    """For an edit in place that is linear in the tensor, the function that returns a new one."""
    return _COPYING_FORMS.get(_name(func))


def reads_no_data(func: Function, args: Any, kwargs: Any) -> bool:
    if _is_getter(func):
        return spelled_out(func) is None
    return _name(func) in _DESCRIPTIONS or (func is Tensor.type and len(args) + len(kwargs) == 1)


def templates(func: Function) -> slice:
    """The arguments of which only the shape, type and device are read, as by `zeros_like`."""
    if (name := _name(func)) in _LIKE_THE_OTHER:
        return slice(1, 2)
    return slice(0, int(name in _LIKE_THE_FIRST))


def copies_values_out(func: Function) -> bool:
    """Whether the result shares no memory with the arguments, and leaves them as they were."""
    return _name(func) in _COPY_VALUES_OUT


def changes_the_object(func: Function) -> bool:
    """Whether a call changes the tensor object itself, so that a view cannot stand in for it."""
    return _name(func) in _CHANGE_THE_OBJECT


def observed_by(func: Function, args: Any, kwargs: Any) -> list[Any] | None:
    """The tensors whose gradients a call wants to see, or None if it is not about gradients."""
    if func not in _ON_GRADIENTS:
        return None
    if func in _BACKWARDS:
        return _torch.tree_leaves(kwargs.get("inputs"))
    if func is torch.autograd.grad:
        return _torch.tree_leaves(args[1])
    only_signals = func is Tensor.register_hook and _fsdp.is_fsdp_signal(args[1])
    return [] if only_signals else [args[0]]


def is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, nn.Parameter, _torch.FakeTensor) and dense


def _is_getter(func: Function) -> bool:
    return _name(func) == "__get__" and hasattr(func.__self__, "__name__")  # type: ignore[attr-defined]


def _name(func: Function) -> str:
    return getattr(func, "__name__", "")
