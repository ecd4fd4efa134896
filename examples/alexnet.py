"""An AlexNet that returns `(output, loss)`: optimized in Python, then trained in C++."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from steps import build, compare_with_eager, train_in_cpp
from torch import Tensor, nn

import autoremat

BUDGET = "70%"
CLASSES = 10


class AlexNet(nn.Module):
    """The original's layers. With `width=64` and `hidden=4096` it has the original's sizes too."""

    def __init__(self, width: int = 16, hidden: int = 64) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_convolution(3, width, 11, stride=4),
            nn.LocalResponseNorm(5),
            nn.MaxPool2d(3, 2),
            *_convolution(width, 3 * width, 5),
            nn.LocalResponseNorm(5),
            nn.MaxPool2d(3, 2),
            *_convolution(3 * width, 6 * width, 3),
            *_convolution(6 * width, 4 * width, 3),
            *_convolution(4 * width, 4 * width, 3),
            nn.MaxPool2d(3, 2),
            nn.AdaptiveAvgPool2d(6),
        )
        self.classifier = nn.Sequential(
            *(nn.Dropout(), nn.Linear(4 * width * 36, hidden), nn.ReLU(inplace=True)),
            *(nn.Dropout(), nn.Linear(hidden, hidden), nn.ReLU(inplace=True)),
            nn.Linear(hidden, CLASSES),
        )

    def forward(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        output = self.classifier(self.features(images).flatten(1))
        return output, nn.functional.cross_entropy(output, targets)


def _convolution(channels: int, out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, out, kernel, stride, min(kernel // 2, 2)), nn.ReLU(inplace=True)]


def batch(size: int = 12) -> tuple[Tensor, Tensor]:
    return torch.randn(size, 3, 224, 224), torch.randint(CLASSES, (size,))


def error_for_grey_images(folder: Path, program: Path) -> str:
    """What the C++ program says of images with one channel."""
    images, targets = batch()
    grey = {"images": images.mean(dim=1, keepdim=True), "targets": targets}
    save_file(grey, folder / "example.safetensors")
    return subprocess.run([program, folder], capture_output=True, text=True, check=False).stderr


def main() -> None:
    inputs = batch()
    model = autoremat.optimize(AlexNet(), BUDGET, inputs)
    print("Python:", compare_with_eager(model, lambda each: each(*inputs)[1]))

    with tempfile.TemporaryDirectory() as scratch:
        folder = autoremat.export(model, Path(scratch), inputs, format="libtorch")
        program = build(folder, "train")
        print("C++:", train_in_cpp(model, folder, program), sep="\n", end="")
        print("C++, given a wrong shape:", error_for_grey_images(folder, program), end="")
    print(f"Python again: loss {model(*inputs)[1].item():.4f}")


if __name__ == "__main__":
    main()
