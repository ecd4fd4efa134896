"""Counts the memory of tensors that the caller holds, without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from autoremat.capture.tape.storages import behind
from autoremat.compat import _torch

Counted = list[tuple[weakref.ref[UntypedStorage], int]]
"""Storages, each with the bytes for which it counts."""


def counted(values: Iterable[Any]) -> Counted:
    """A slice of a data set counts at its own size, and an activation as its whole storage."""
    if _torch.inside_func_transform():  # its tensors have no storage
        return []
    tensors = (x for x in values if isinstance(x, Tensor) and not isinstance(x, nn.Parameter))
    return [
        (weakref.ref(storage), storage.nbytes() if x.requires_grad else _at_most(x, storage))
        for x in tensors
        for storage in behind(x)
    ]


def _at_most(tensor: Tensor, storage: UntypedStorage) -> int:
    return min(storage.nbytes(), tensor.numel() * tensor.element_size())


class Tally:
    """Each storage counts once, as it was first added, until it is freed."""

    def __init__(self) -> None:
        self._nbytes: dict[int, int] = {}
        self._watches: list[weakref.ref[UntypedStorage]] = []

    def add(self, storage: UntypedStorage, nbytes: int) -> int:
        """Returns by how much the total has grown."""
        key, sizes = id(storage), self._nbytes
        if key in sizes:
            return 0
        sizes[key] = nbytes
        self._watches.append(weakref.ref(storage, lambda _: sizes.pop(key, None)))
        return nbytes

    def __contains__(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._nbytes

    @property
    def total_bytes(self) -> int:
        return sum(self._nbytes.values())

    def bytes_of(self, storages: Counted) -> int:
        return sum(self._nbytes.get(key, 0) for key in {id(ref()) for ref, _ in storages})
