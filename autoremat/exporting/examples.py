"""The example inputs of an export, which can be cut down to any smaller batch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.api import as_args
from autoremat.compat._torch import tree_map_only
from autoremat.exporting import _tracing
from autoremat.exporting.python_files.runtime import dense_strides, named_arguments

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Examples:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positional: tuple[str, ...]
    """The names of the arguments that may be given by position."""
    batch_dim: int
    batched: tuple[str, ...]
    """The tensors that shrink with the batch."""

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Any, kwargs: Mapping[str, Any] | None, batch_dim: int
    ) -> Examples:
        args, kwargs = as_args(inputs), dict(kwargs or {})
        signature = inspect.signature(model.forward)
        signature.bind(*args, **kwargs)  # raises the TypeError that the call would
        positional = tuple(n for n, p in signature.parameters.items() if p.kind in _POSITIONAL)
        named = named_arguments(positional, args, kwargs)
        for name, leaf in named.items():
            if not isinstance(leaf, Tensor | bool | int | float | str | None):
                raise TypeError(
                    f"The example `{name}` is a {type(leaf).__name__}. An export takes tensors, "
                    "numbers, strings and None, and tuples, lists and dicts of them."
                )
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        sizes = {n: x.shape[batch_dim] for n, x in tensors.items() if 0 <= batch_dim < x.dim()}
        batch_size = next(iter(sizes.values()), 0)
        if not batch_size:
            raise ValueError(
                f"The examples hold no tensor with samples along dimension {batch_dim}."
            )
        batched = tuple(name for name, size in sizes.items() if size == batch_size)
        return cls(args, kwargs, positional, batch_dim, batched)

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.positional, self.args, self.kwargs)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: leaf for name, leaf in self.named.items() if isinstance(leaf, Tensor)}

    @property
    def batch_size(self) -> int:
        return self.tensors[self.batched[0]].shape[self.batch_dim]

    @property
    def copied_bytes(self) -> int:
        """The size of the inputs with gaps or repeats in their storage, which each call copies."""
        tensors = self.tensors.values()
        return sum(x.nbytes for x in tensors if not x.permute(order_of(x)).is_contiguous())

    def resized(self, batch_size: int, varying: bool) -> Examples:
        """Copies of the first samples, laid out as an export lays out its inputs."""
        names = iter(self.tensors)

        def copy(tensor: Tensor) -> Tensor:
            batched = next(names) in self.batched
            part = tensor.narrow(self.batch_dim, 0, batch_size) if batched else tensor
            strides = dense_strides(part.shape, order_of(tensor))
            result = part.new_empty_strided(part.shape, strides).copy_(part)
            if batched and varying:
                _tracing.mark_varying(result, self.batch_dim)
            return result.requires_grad_(tensor.requires_grad)

        with torch.no_grad():
            args, kwargs = tree_map_only(Tensor, copy, (self.args, self.kwargs))
        return Examples(args, kwargs, self.positional, self.batch_dim, self.batched)


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    return tuple(range(tensor.dim())) if 0 in tensor.stride() else tensor.dim_order()
