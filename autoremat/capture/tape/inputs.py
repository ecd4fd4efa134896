"""Describes a call's arguments without their data, to recognize calls that are alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.tape.storages import unwrapped
from autoremat.cost.settings import backend_settings

_SCALARS = (type(None), bool, int, float, str)


def contents(value: Any) -> Iterator[Any]:
    """The leaves of nested sequences, mappings and dataclasses."""
    if isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from contents(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from contents([getattr(value, f.name, None) for f in dataclasses.fields(value)])
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in contents(value) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call, without their data."""

    kind: Hashable
    """Equal for calls that may differ in size, but should meet the same backward kernels."""
    sizes: tuple[tuple[int, ...], ...]
    options: tuple[Any, ...]
    """The arguments that are not tensors."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
        leaves = list(contents((args, kwargs)))
        inner = (part for x in leaves if isinstance(x, Tensor) for part in unwrapped(x))
        tensors = [x for x in inner if not x.is_nested]
        autocast = [
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in ("cpu", "cuda")
        ]
        return cls(
            kind=(backend_settings(), *autocast, *map(_kind, tensors)),
            sizes=tuple(tuple(tensor.shape) for tensor in tensors),
            options=(*kwargs, *(x if type(x) in _SCALARS else type(x) for x in leaves)),
        )

    def growth(self, other: Inputs) -> float:
        """By how much these have grown from `other`, in the argument that grew most."""
        ratios = [
            torch.Size(new).numel() / max(1, torch.Size(old).numel())
            for new, old in zip(self.sizes, other.sizes, strict=True)
            if new != old
        ]
        return max(ratios, default=1.0)


def _kind(tensor: Tensor) -> Hashable:
    dense = tensor.layout is torch.strided and tensor.is_contiguous()
    degenerate = tuple(min(size, 2) for size in tensor.shape)
    return tensor.dtype, tensor.device, tensor.requires_grad, dense, degenerate
