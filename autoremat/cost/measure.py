"""Runs one kernel on the device, for its time and workspace."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autoremat._allocator import allocations
from autoremat.capture.ir import Layout, leaves, map_operands
from autoremat.cost.kernel import Kernel

log = logging.getLogger(__name__)

_TIMING_SECONDS = 0.04  # a kernel is repeated until this is spent
_MOST_REPEATS = 5


@dataclass(frozen=True)
class Measurement:
    seconds: float
    workspace_bytes: int
    strides: tuple[tuple[int, ...] | None, ...]
    """Those of each real result."""


def measure(
    kernel: Kernel, device: torch.device, borrowed: Mapping[Layout, Tensor]
) -> Measurement | None:
    """Returns None if the kernel rejects made-up data.

    Call this in a thread of its own, where the user's autocast, modes and profiler do not reach.
    """

    def operand(x: Any) -> Any:
        if type(x) is not Layout:
            return x
        return (borrowed[x] if x in borrowed else _made_up(x)).as_strided(x.shape, x.strides)

    try:
        args, kwargs = map_operands(operand, (kernel.args, dict(kernel.kwargs)))
        # Timing goes first, and absorbs what happens only once: cuBLAS's buffer, autotuning.
        seconds = _seconds(kernel, args, kwargs, device)
        with allocations(device) as changes:
            result = kernel.func(*args, **kwargs)
        strides = tuple(x.stride() if isinstance(x, Tensor) else None for x in leaves(result))
    except (RuntimeError, IndexError, ValueError) as error:
        log.debug("estimating %s, which could not be measured: %s", kernel.func, error)
        return None
    promised = sum(layout.span_bytes for layout in kernel.outputs if layout)
    return Measurement(seconds, max(0, max(accumulate(changes), default=0) - promised), strides)


def _made_up(layout: Layout) -> Tensor:
    """Zero is a valid index and a half a valid probability. Masks select the most they can."""
    dtype = layout.dtype
    fill = 0.5 if dtype.is_floating_point else int(dtype == torch.bool)
    size = (layout.span_bytes // dtype.itemsize,)
    return torch.full(size, fill, dtype=dtype, device=layout.device)


def _seconds(kernel: Kernel, args: Any, kwargs: Any, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    # Linux can leave out the time that a CPU kernel loses to other processes.
    clock = (
        time.thread_time if (device.type, sys.platform) == ("cpu", "linux") else time.perf_counter
    )
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_REPEATS and sum(times) < _TIMING_SECONDS):
        wait(device)
        start = clock()
        kernel.func(*args, **kwargs)
        wait(device)
        times.append(clock() - start)
    return min(times)
