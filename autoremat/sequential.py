"""A sequence of layers with a budget of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from torch import nn

from autoremat import api
from autoremat.run.stats import Stats


class CheckpointedSequential(nn.Module):
    """Calls its layers in order, and trains within `budget`, which is as for `optimize`."""

    def __init__(self, budget: api.BudgetLike) -> None:
        super().__init__()
        api.optimize(self, budget)

    def add_layer(self, layer: Callable[..., Any]) -> Self:
        """Append a module or a function.

        Weights that a function closes over get their gradients, but are not among `parameters()`.
        """
        if isinstance(layer, type) or not callable(layer):
            raise TypeError(f"A layer must be an nn.Module or a function, not {layer!r}.")
        module = layer if isinstance(layer, nn.Module) else _Function(layer)
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, x: Any) -> Any:
        for layer in self._modules.values():  # children() would skip a layer added twice
            assert layer is not None
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> nn.Module | None:
        return list(self._modules.values())[index]

    def get_stats(self) -> Stats:
        """Steps run, plans made, bytes held now, and regions and ops recomputed."""
        return api.get_stats(self)

    def clear_checkpoints(self) -> None:
        """Drop what unfinished forward passes hold. Their backward passes then raise an error."""
        api.clear_checkpoints(self)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")
