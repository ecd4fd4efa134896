"""What the examples share: a step beside eager's, and training an export in C++."""

from __future__ import annotations

import copy
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import autoremat
from autoremat.budget import format_bytes
from autoremat.peak import measure_peak_bytes


@dataclass(frozen=True)
class Comparison:
    eager_peak_bytes: int
    budget_bytes: int
    peak_bytes: int
    gradient_difference: float

    def __str__(self) -> str:
        return (
            f"peak {format_bytes(self.eager_peak_bytes)} -> {format_bytes(self.peak_bytes)} in a "
            f"budget of {format_bytes(self.budget_bytes)}; "
            f"gradients differ from eager's by {self.gradient_difference:.1g}"
        )


def compare_with_eager(model: nn.Module, loss_of: Callable[[Any], Tensor]) -> Comparison:
    """Measure a step of an optimized model, and the same step of a plain copy."""
    eager = autoremat.restore(copy.deepcopy(model))
    peaks = []
    for each in (eager, model):
        torch.manual_seed(0)
        each.zero_grad()
        peaks.append(measure_peak_bytes(lambda each=each: loss_of(each).backward()))
    pairs = zip(eager.parameters(), model.parameters(), strict=True)
    difference = max((a.grad - b.grad).abs().max().item() for a, b in pairs)
    return Comparison(peaks[0], autoremat.get_plan(model).budget_bytes, peaks[1], difference)


def build(source: Path, target: str, folder: Path | None = None) -> Path:
    """Build a CMake project against this environment's torch, and return the program."""
    cmake = which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    folder = folder or source / "build"
    configure = [cmake, "-S", source, "-B", folder, f"-DPython3_EXECUTABLE={sys.executable}"]
    for command in (configure, [cmake, "--build", folder]):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder / target


def train_in_cpp(model: nn.Module, folder: Path, program: Path, steps: int = 5) -> str:
    """Run an export's `train`, load the weights that it wrote into `model`, and return its log."""
    log = subprocess.check_output([program, folder, str(steps)], text=True)
    model.load_state_dict(load_file(folder / "trained.safetensors"))
    return log
