"""A network around a fast Walsh-Hadamard transform, written with slices and as a C++ operator."""

from __future__ import annotations

import os
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from steps import Comparison, compare_with_eager
from torch import Tensor, nn
from torch.utils import cpp_extension

import autoremat

Transform = Callable[[Tensor], Tensor]


def with_slices(x: Tensor) -> Tensor:
    x, half = x.clone(), 1
    while half < x.shape[-1]:
        pairs = x.view(*x.shape[:-1], -1, 2, half)
        low = pairs[..., 0, :].clone()
        pairs[..., 0, :] = low + pairs[..., 1, :]
        pairs[..., 1, :] = low - pairs[..., 1, :]
        half *= 2
    return x


def compile_operator(folder: str | Path) -> Transform:
    """Builds and loads walsh_hadamard.cpp, which needs a C++ compiler and ninja."""
    source = str(Path(__file__).with_suffix(".cpp"))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with mock.patch.dict(os.environ, PATH=path):
        cpp_extension.load(
            "hadamard", source, ["-std=c++20"], build_directory=str(folder), is_python_module=False
        )

    def transform(x: Tensor) -> Tensor:
        return torch.ops.hadamard.transform(x)

    # The transform is linear and symmetric, and so is its own backward.
    torch.library.register_autograd("hadamard::transform", lambda _, gradient: transform(gradient))
    torch.library.register_fake("hadamard::transform", lambda x: x.new_empty(x.shape))
    return transform


class Network(nn.Module):
    """Each layer scales its features, mixes them with the transform, and adds the result."""

    def __init__(self, transform: Transform, width: int = 32, depth: int = 6) -> None:
        super().__init__()
        self.transform = transform
        self.scales = nn.Parameter(torch.randn(depth, width) / width**0.5)
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        for scale in self.scales:
            x = x + nn.functional.gelu(self.transform(x * scale))
        return self.head(x)


def compare(transform: Transform) -> Comparison:
    x = torch.randn(4096, 32)
    model = autoremat.optimize(Network(transform), "60%", (x,))
    return compare_with_eager(model, lambda each: each(x).square().mean())


def main() -> None:
    print("slice assignments:", compare(with_slices))
    with tempfile.TemporaryDirectory() as scratch:
        print("C++ operator:", compare(compile_operator(scratch)))


if __name__ == "__main__":
    main()
