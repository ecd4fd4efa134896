"""Supplies saved tensors under compiled autograd, which traces the unpack hook into one graph.

A graph break there would keep every tensor of the backward pass alive. So the hook becomes a call
of a custom operator, which finds its forward pass by a number.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from autoremat.capture.tape.handles import Handle
from autoremat.compat import _torch


class Opener(Protocol):
    def open_compiled(self, index: int) -> Tensor: ...


_openers: weakref.WeakValueDictionary[int, Opener] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def key_for(opener: Opener) -> Tensor:
    """Register a forward pass, and return its number as a tensor, which is not compiled in."""
    _openers[number := next(_numbers)] = opener
    with _torch.no_dispatch_modes():
        return torch.frombuffer(bytearray(number.to_bytes(8, sys.byteorder)), dtype=torch.int64)


def traced_open(key: Tensor, handle: Handle) -> Tensor:
    if handle.tensor is not None:
        return handle.tensor
    shape, strides, _, dtype, device = handle.layout
    return _saved(key, handle.index, shape, strides, dtype, device)


@torch.library.custom_op("autoremat::saved", mutates_args=())
def _saved(
    key: Tensor,
    index: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return _openers[int(key)].open_compiled(index)


@_saved.register_fake
def _(
    key: Tensor,
    index: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
