"""Counts the memory that tensors hold, which on a CPU no allocator reports."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoremat.compat import _torch


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, or else the tensor."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def stored_bytes(tensor: Tensor) -> int:
    """A tensor's size. For a sharded or quantized one, that of the plain tensors inside it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.numel() * tensor.element_size()
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return sum(stored_bytes(x) for x in inner if isinstance(x, Tensor))


class HostTensors:
    """The CPU tensors that Python can see, with their gradients and DDP's buckets.

    PyTorch keeps no count of its CPU memory, so they are found among the collector's objects.
    """

    def __init__(self) -> None:
        self._storages = weakref.WeakSet[torch.UntypedStorage]()
        self._bucket_bytes = 0

    def search(self) -> None:
        """Find the tensors made since the last search. It takes some tens of milliseconds."""
        kinds = {Tensor, *_family(nn.Parameter), *_family(DistributedDataParallel)}
        found = [thing for thing in gc.get_objects() if type(thing) in kinds]
        self.add(found)
        wrappers = (x for x in found if isinstance(x, DistributedDataParallel))
        self._bucket_bytes = sum(map(_bucket_bytes, wrappers))

    def add(self, things: Iterable[object]) -> None:
        with _torch.no_function_modes():
            for tensor in filter(_is_plain, things):
                self._storages.add(tensor.untyped_storage())
                if tensor.is_leaf and _is_plain(tensor.grad):
                    self._storages.add(tensor.grad.untyped_storage())

    @property
    def held_bytes(self) -> int:
        """The size of the tensors that were found or added, and are still alive."""
        return self._bucket_bytes + sum(storage.nbytes() for storage in self._storages)


def _is_plain(thing: Any) -> TypeGuard[Tensor]:
    kind = type(thing)
    if kind is not Tensor and not issubclass(kind, nn.Parameter):
        return False
    return not nn.parameter.is_lazy(thing) and thing.is_cpu and _torch.has_storage(thing)


def _bucket_bytes(wrapper: DistributedDataParallel) -> int:
    """The size of DDP's buckets, less the gradients that are views of them and so are counted."""
    weights = (x for x in wrapper.parameters() if x.requires_grad and x.is_cpu)
    viewed = getattr(wrapper, "gradient_as_bucket_view", False)
    return sum(x.nbytes for x in weights if x.grad is None or not viewed)


def _family(kind: type[object]) -> Iterator[type]:
    """A class and all its subclasses."""
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
