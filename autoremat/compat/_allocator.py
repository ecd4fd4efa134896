"""The private PyTorch names through which autoremat watches the allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig


def is_itemized(device: torch.device) -> bool:
    """Whether `allocations` can list this thread's allocations one by one.

    That takes the profiler, which knows two kinds of device and runs once on a thread.
    """
    return device.type == "cpu" or (device.type == "cuda" and not _is_profiling())


@contextlib.contextmanager
def allocations(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that on exit holds the bytes allocated (+) and freed (-), in order.

    Where they cannot be itemized it holds their two totals, which bound the peak from above. Either
    way the allocator's peak statistics are left alone. cudaMallocAsync reports nothing.
    """
    with _itemized(device) if is_itemized(device) else _totals(device) as changes:
        yield changes


@contextlib.contextmanager
def _itemized(device: torch.device) -> Iterator[list[int]]:
    """Lists allocations with the legacy profiler, which works beside one on another thread."""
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


@contextlib.contextmanager
def _totals(device: torch.device) -> Iterator[list[int]]:
    def so_far() -> list[int]:
        stats = torch.accelerator.memory_stats(device)
        return [stats.get(f"allocated_bytes.all.{kind}", 0) for kind in ("allocated", "freed")]

    changes: list[int] = []
    allocated_before, freed_before = so_far()
    yield changes
    allocated, freed = so_far()
    changes += [allocated - allocated_before, freed_before - freed]


def _is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def cuda_settings() -> dict[str, Any]:
    """The settings of CUDA's native allocator, as it parsed them."""
    return torch.cuda.memory._snapshot()["allocator_settings"]


def keep_large_blocks_whole() -> Callable[[], None]:
    """Have CUDA's allocator split no block of 128 MiB or more. Returns what undoes that.

    This limits fragmentation: a small tensor in a large segment keeps all of it from being
    released. Nothing changes if the user has set `max_split_size_mb` or `expandable_segments`.

    The limit must lie above every segment that is split already. The allocator takes a free block
    of that size for a whole segment, and would release it with the live tensors beside it.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return lambda: None
    settings, configure = cuda_settings(), torch._C._accelerator_setAllocatorSettings
    if settings["expandable_segments"] or settings["max_split_size"] > 0:
        return lambda: None
    before = settings["PYTORCH_CUDA_ALLOC_CONF"]
    torch.cuda.empty_cache()
    split = (x["total_size"] for x in torch.cuda.memory_snapshot() if len(x["blocks"]) > 1)
    size_mib = max(128, (max(split, default=0) >> 20) + 1)
    ours = ",".join(filter(None, (before, f"max_split_size_mb:{size_mib}")))

    def undo() -> None:
        if cuda_settings()["PYTORCH_CUDA_ALLOC_CONF"] == ours:
            configure(before)

    configure(ours)
    return undo
