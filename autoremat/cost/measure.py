"""Runs one kernel on made-up data, for its time, its workspace and the size of its results."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import Any

import torch
from torch import Tensor

from autoremat.compat import _torch
from autoremat.compat._allocator import allocations
from autoremat.compat.accelerator import on_backward_thread
from autoremat.cost.kernel import Kernel
from autoremat.cost.operands import Operands
from autoremat.ir.calls import Call, Layout, leaves
from autoremat.ir.draws import taking_a_generator
from autoremat.ir.operators import CONVOLUTIONS, by_name, is_random
from autoremat.ir.primitives import default_generator

log = logging.getLogger(__name__)

_TIMING_SECONDS = 0.02  # a kernel is repeated until this is spent
_MOST_REPEATS = 4


@dataclass(frozen=True)
class Measurement:
    seconds: float | None
    """None if the kernel was not timed."""
    workspace_bytes: int | None
    """None if the allocator does not tell."""
    strides: tuple[tuple[int, ...] | None, ...]
    """The strides of each real result."""
    surplus_bytes: tuple[int, ...]
    """How much larger each result's storage is than its layout, as with `mse_loss`'s scalar."""


def measure(operands: Operands, device: torch.device, timed: bool) -> Measurement | None:
    """Returns None if the kernel rejects made-up data. Raises `torch.OutOfMemoryError`."""
    kernel = operands.kernel
    try:
        with _undisturbed():
            args, kwargs = operands.make()
            with _drawing_aside(kernel, args, kwargs) as run:
                if not is_autotuned(kernel):
                    return _measured(kernel, run, device, timed)
                there = on_backward_thread(device, lambda: _measured(kernel, run, device, True))
                if kernel.packet is torch.ops.aten.convolution_backward:
                    return there
                here = _measured(kernel, run, device, True)
                return max(here, there, key=lambda found: found.workspace_bytes or 0)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an extension may raise anything
        log.debug("estimating %s, which could not be measured: %s", kernel.func, error)
        return None


def is_autotuned(kernel: Kernel) -> bool:
    """Whether cuDNN picks the algorithm by timing, which it does anew on each thread."""
    return (
        torch.backends.cudnn.benchmark
        and kernel.packet in CONVOLUTIONS
        and kernel.layouts[0].device.type == "cuda"
    )


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps the user's autocast, modes and transforms away from the kernel."""
    with (
        _torch.no_function_modes(),
        _torch.no_dispatch_modes(),
        _torch.no_autocast(),
        _torch.no_transforms(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def _drawing_aside(kernel: Kernel, args: Any, kwargs: Any) -> Iterator[functools.partial[Any]]:
    """The kernel as a function that leaves every default generator as it was.

    Rewinding a generator would repeat what another thread drew meanwhile. So a kernel gets its own
    where it takes one, and otherwise draws from a stream that is thrown away.
    """
    func, generators = kernel.func, []
    if is_random(Call(func, kernel.args, kwargs, ())):
        if taking := taking_a_generator(func):
            own = {"generator": torch.Generator(kernel.accelerator or "cpu")}
            func, args, kwargs = taking, (), by_name(func, args, kwargs) | own
        else:
            devices = {torch.device("cpu"), *(layout.device for layout in kernel.layouts)}
            generators = list(map(default_generator, devices))
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.seed()
        yield functools.partial(func, *args, **kwargs)


def _measured(
    kernel: Kernel, run: functools.partial[Any], device: torch.device, timed: bool
) -> Measurement:
    """Run the kernel once for its memory, which also warms it up, and then for its time."""
    if timed and (kernel.packet is None or is_autotuned(kernel)):
        run()
    found = _memory(kernel, run, device)
    return replace(found, seconds=_seconds(run, device)) if timed else found


def _memory(kernel: Kernel, run: functools.partial[Any], device: torch.device) -> Measurement:
    with allocations(device) as changes:
        result = run()
    pairs = list(zip_longest(leaves(result), kernel.outputs))
    given = _storages((run.args, tuple(run.keywords.values())))
    unforeseen = _storages([x for x, layout in pairs if layout is None]) - given
    # What is still held is the results, and what a library allocates once, as cuBLAS does.
    levels = list(accumulate(changes, initial=0))
    workspace_bytes = max(levels) - levels[-1] + sum(x.nbytes() for x in unforeseen)
    sized_by_data = torch.Tag.dynamic_output_shape in getattr(kernel.func, "tags", ())
    return Measurement(
        None,
        workspace_bytes if any(changes) or _reports_allocations(device) else None,
        tuple(x.stride() if _is_dense(x) else None for x, _ in pairs),
        () if sized_by_data else tuple(_surplus_bytes(x, layout) for x, layout in pairs),
    )


def _reports_allocations(device: torch.device) -> bool:
    """Tells a kernel that allocates nothing from an allocator that shows nothing."""
    with allocations(device) as changes:
        torch.empty(1, device=device)
    return any(changes)


def _is_dense(result: Any) -> bool:
    return isinstance(result, Tensor) and result.layout == torch.strided


def _storages(tensors: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in leaves(tensors) if _is_dense(x)}


def _surplus_bytes(result: Any, layout: Layout | None) -> int:
    if layout is None or not _is_dense(result):
        return 0
    return max(0, result.untyped_storage().nbytes() - layout.span_bytes)


def _seconds(run: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    # Linux can leave out the time that a CPU kernel loses to other processes.
    clock = (
        time.thread_time if (device.type, sys.platform) == ("cpu", "linux") else time.perf_counter
    )
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _TIMING_SECONDS:
        wait(device)
        start = clock()
        run()
        wait(device)
        times.append(clock() - start)
    return min(times)
