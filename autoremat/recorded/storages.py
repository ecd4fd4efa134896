"""Tensors, storages and version counters, taken apart and put together."""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from autoremat._torch import FakeTensor, is_zero_tensor, version
from autoremat.capture.ir import Layout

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


def parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the data of a sparse or nested one."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested else []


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


def fake_like(layout: Layout) -> Tensor:
    """Under a fake mode, a tensor with this layout."""
    return torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )


class Witness:
    """Tells whether a tensor has been written in place since. Only `holds` keeps its memory."""

    __slots__ = ("_version", "alias")

    def __init__(self, tensor: Tensor, holds: bool = False) -> None:
        fake = isinstance(tensor, FakeTensor)  # its alias would keep its storage in the plan
        self.alias = _NOTHING if fake else tensor.detach()
        self._version = None if fake or tensor.is_inference() else version(tensor)
        if (
            not (holds or self._version is None)
            and type(self.alias) is Tensor
            and is_dense(tensor, False)
        ):
            self.alias.data = _NOTHING  # the version counter stays shared

    @property
    def changed(self) -> bool:
        return self._version is not None and version(self.alias) != self._version
