"""Measures the peak memory of real work, as the allocator reports it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import accumulate

import torch

from autoremat.compat._allocator import allocations


def measure_peak_bytes(action: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most tensor memory that `action` holds above what was held when it began."""
    device = torch.device(device)
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        start = torch.accelerator.memory_allocated(device)
        action()
        return torch.accelerator.max_memory_allocated(device) - start
    with allocations(device) as changes:
        action()
    return max(accumulate(changes, initial=0))
