"""Helpers for the storages behind tensors, and for noticing in-place edits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoremat.compat._torch import (
    FakeTensor,
    OpOverload,
    is_wrapper,
    is_zero_tensor,
    no_dispatch_modes,
    schema,
    version,
)
from autoremat.ir.calls import Layout, Ref, leaves, map_operands
from autoremat.ir.operators import traits_of

_NOTHING = torch.empty(0, device="cpu")
_NO_OVERRIDE = Tensor.__torch_dispatch__


def is_dense(tensor: Tensor, fake: bool) -> bool:
    """Whether a tensor is an ordinary window on one storage, in a step that is `fake` or real."""
    kind = type(tensor)
    ordinary = kind.__torch_dispatch__ is _NO_OVERRIDE or (fake and kind is FakeTensor)
    return (
        ordinary
        and tensor.layout is torch.strided
        and not (
            tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_zero_tensor(tensor)
        )
    )


def is_plain(tensor: Tensor, fake: bool) -> bool:
    """Whether it is dense, and its storage holds its values: it is not conjugated or negated."""
    return is_dense(tensor, fake) and not (tensor.is_conj() or tensor.is_neg())


def has_subclass(types: Sequence[type[Tensor]]) -> bool:
    """Whether a dispatch mode should let an operand go first, and then see the calls it makes."""
    return any(x.__torch_dispatch__ is not _NO_OVERRIDE and x is not FakeTensor for x in types)


def takes_nested(args: Sequence[Any]) -> bool:
    """Whether one of the leading operands is a nested tensor of the strided layout."""
    for x in args[:2]:  # noqa: SIM110 (a generator would double the cost, at every operator)
        if type(x) is Tensor and x.is_nested:
            return True
    return False


def parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the data of a sparse or nested one."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested else []


def unwrapped(tensor: Any) -> Iterator[Tensor]:
    """The tensors inside a wrapper subclass such as `DTensor`, or else the tensor itself."""
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from unwrapped(inner)


def behind(tensor: Tensor) -> set[UntypedStorage]:
    """The storages of a dense tensor, or of the dense tensors inside a wrapper."""
    return {x.untyped_storage() for x in unwrapped(tensor) if is_dense(x, fake=True)}


def window(storage: UntypedStorage, layout: Layout) -> Tensor:
    shape, strides, offset, dtype, device = layout
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return window(storage, Layout((storage.nbytes(),), (1,), 0, torch.uint8, storage.device))


def copy(storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


def stand_in(layout: Layout) -> Tensor:
    """A tensor with no data."""
    return fake_like(layout._replace(device=torch.device("meta")))


def result_bytes(func: OpOverload, args: Any, kwargs: Any) -> int | None:
    """What a call will allocate for its results, if that can be told without data."""

    def without_data(operand: Any) -> Any:
        layout = operand.layout if type(operand) is Ref else operand
        layout = Layout.of(operand) if isinstance(operand, Tensor) else layout
        return stand_in(layout) if type(layout) is Layout else operand

    if (traits := traits_of(func)).effects or traits.silent:
        return None
    try:
        with no_dispatch_modes():
            args, kwargs = map_operands(without_data, (args, kwargs))
            if any(each.name == "device" and each.kwarg_only for each in schema(func).arguments):
                kwargs["device"] = "meta"
            if not (given := _storages_in((args, *kwargs.values()))) and "device" not in kwargs:
                return None
            made = _storages_in(func(*args, **kwargs)) - given
    except Exception:  # it has no shape rule, or its result is sized by data
        return 0 if traits.writes else None
    return sum(storage.nbytes() for storage in made)


def _storages_in(operands: Any) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in leaves(operands) if isinstance(x, Tensor)}


def fake_like(layout: Layout) -> Tensor:
    """Under a fake mode, a tensor with this layout."""
    return torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )


class Witness:
    """Tells whether a tensor has been edited in place. It keeps the data only if it `holds`."""

    __slots__ = ("_version", "alias")

    def __init__(self, tensor: Tensor, holds: bool = False, dense: bool = False) -> None:
        """A caller who knows that the tensor is `dense` saves it the test."""
        if isinstance(tensor, FakeTensor):  # its alias would keep its storage in the plan
            self.alias, self._version = _NOTHING, None
            return
        self.alias = alias = tensor.detach()
        self._version = None if tensor.is_inference() else version(tensor)
        if holds or self._version is None:
            return
        if type(alias) is Tensor and (dense or is_dense(tensor, False)):
            alias.data = _NOTHING  # the version counter stays shared
        elif is_wrapper(alias) and alias is not tensor:
            for name in alias.__tensor_flatten__()[0]:
                if isinstance(getattr(alias, name), Tensor):
                    setattr(alias, name, _NOTHING)

    @property
    def changed(self) -> bool:
        return self._version is not None and version(self.alias) != self._version

    def ignore_changes(self) -> None:
        self._version = None

    def require_unchanged(self, shape: Sequence[Any]) -> None:
        """Raise autograd's error after an edit. Autograd skips this check under hooks."""
        if self.changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(shape)} has changed since it was "
                "saved. Hint: torch.autograd.set_detect_anomaly(True) shows the operation that "
                "saved it."
            )
