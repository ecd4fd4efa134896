"""Checks that a device is supported, and prepares it so that a first step can be measured."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch.nn import functional

Result = TypeVar("Result")

_NEEDS = {
    "default_generators": "no random generator that a recomputation could rewind",
    "memory_stats": "no statistics of its allocator, from which workspace could be measured",
    "get_per_process_memory_fraction": "no way to tell how much memory the process may use",
}


def require_supported(device: torch.device) -> None:
    """Raises `ValueError` for a device on which a budget could not be kept."""
    if device.type in ("cpu", "meta"):
        return
    backend = getattr(torch, device.type, None)
    if lacking := [words for name, words in _NEEDS.items() if not hasattr(backend, name)]:
        raise ValueError(
            f"autoremat cannot train on a {device.type!r} device, for which PyTorch offers "
            f"{' and '.join(lacking)}. Use a CPU or a GPU, or torch.utils.checkpoint."
        )


def prepare(devices: Iterable[torch.device]) -> None:
    """Refuse unsupported devices, and make the one-time allocations that a first step would.

    cuBLAS keeps up to 32 MiB on each thread that multiplies matrices, which is no part of a step.
    """
    for device in set(devices):
        require_supported(device)
        if device.type == "cuda":
            _multiply(device)
            on_backward_thread(device, lambda device=device: _multiply(device))  # type: ignore[misc]


def _multiply(device: torch.device) -> None:
    x = torch.zeros(16, 16, device=device)
    functional.linear(x, x, x[0]) @ x  # with a bias it goes through cuBLASLt


def is_capturing(device: torch.device) -> bool:
    """Whether kernels go into a CUDA graph now, and do not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_backward_thread(device: torch.device, action: Callable[[], Result]) -> Result:
    """Run `action` on the thread on which autograd runs this device's backward passes."""
    results: list[Result] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device=device, requires_grad=True)
        root = leaf.clone()
        root.register_hook(lambda _: results.append(action()))
        torch.autograd.grad(root, leaf)
    return results[0]
