"""The private PyTorch names through which autoremat watches the allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._C._profiler import _ExperimentalConfig


@contextlib.contextmanager
def allocations(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that on exit holds the bytes this thread allocated (+) and freed (-), in order.

    The legacy profiler is local to its thread, so it works beside a profiler of the user's, and it
    leaves the CUDA allocator's peak statistics alone.
    """
    autograd = torch._C._autograd
    state = torch._C._profiler.ProfilerState.CPU
    config = torch._C._profiler.ProfilerConfig(
        state, False, True, False, False, False, _ExperimentalConfig()
    )
    changes: list[int] = []
    autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    on_host = device.type == "cpu"
    changes += [e.cpu_memory_usage() if on_host else e.cuda_memory_usage() for e in events]
