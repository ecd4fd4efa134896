"""A `CheckpointedSequential` of closures, and its statistics."""

from __future__ import annotations

from collections.abc import Callable

import torch
from steps import compare_with_eager
from torch import Tensor, nn

import autoremat


def ripple(frequency: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x + torch.sin(frequency * x) * torch.sigmoid(x) / frequency


def network(width: int = 64) -> autoremat.CheckpointedSequential:
    layers = autoremat.CheckpointedSequential("40%")
    for frequency in range(1, 9):
        layers.add_layer(nn.Linear(width, width)).add_layer(ripple(frequency))
    return layers.add_layer(lambda x: x.square().mean())


def main() -> None:
    layers, x = network(), torch.randn(2048, 64)
    layers(x).backward()  # the first step plans
    print(compare_with_eager(layers, lambda each: each(x)))
    print("after two steps:", layers.get_stats())

    loss = layers(x)
    print("after a forward pass alone:", layers.get_stats())
    layers.clear_checkpoints()
    print("after clear_checkpoints():", layers.get_stats())
    try:
        loss.backward()
    except RuntimeError as error:
        print("backward():", error)


if __name__ == "__main__":
    main()
