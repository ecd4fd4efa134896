"""The cost of each kernel: measured where the device is at hand, and estimated otherwise."""

from __future__ import annotations

import contextlib
import math
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from autoremat.compat._allocator import is_itemized
from autoremat.compat.accelerator import is_capturing, require_supported
from autoremat.cost.devices import ROOFLINES, Roofline
from autoremat.cost.kernel import Kernel
from autoremat.cost.measure import Measurement, is_autotuned, measure
from autoremat.cost.operands import Operands, accepts_made_up, borrowable
from autoremat.cost.rounding import NO_ROUNDING, Rounding, rounding_on
from autoremat.cost.settings import backend_settings
from autoremat.cost.workspace import likely_workspace_bytes
from autoremat.ir.calls import Call, Layout
from autoremat.ir.draws import COMPARED_BYTES
from autoremat.ir.operators import is_random
from autoremat.support.cache import Cache, digest, source_digest

_measurements = Cache("kernels", Measurement)

_SCALAR_BYTES = 2048  # workspace up to this is Python numbers wrapped in tensors
_MOST_UNTIMED = 20_000  # measurements to remember, of the kernels at sizes that came later


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    workspace_bytes: int
    flops: int
    surplus_bytes: tuple[int, ...] = ()
    """What the storage of each result has beyond its layout. Empty if none has any."""
    guessed: bool = False
    """Whether the workspace has not been measured."""


class Costs:
    """The cost of each kernel on `device`, under one set of backend settings.

    With a `stand_in`, no kernel runs, and costs are estimated from that device's roofline.
    """

    def __init__(self, device: torch.device, stand_in: Roofline | None = None) -> None:
        self.device = device
        self.measures = stand_in is None
        if stand_in:
            self.rounding = Rounding() if stand_in.memory_bytes else NO_ROUNDING
        else:
            require_supported(device)
            self.rounding = rounding_on(device)
        self.roofline = stand_in or ROOFLINES["cpu" if device.type == "cpu" else "h100"]
        self.name = stand_in.name if stand_in else _device_name(device)
        self.measurements: dict[Kernel, Measurement | None] = {}
        """What each kernel measured, or None for one that cannot run on made-up data."""
        self.revision = 0
        """Goes up whenever a cost changes."""
        self._costs: dict[Kernel, Cost] = {}
        self._estimates: dict[Kernel, Cost] = {}
        self._untimed: dict[Kernel, None] = {}
        self._lent: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def __getitem__(self, kernel: Kernel) -> Cost:
        """What `measure` found. Before that, the roofline's time and the likely workspace."""
        cost = self._costs.get(kernel) or self._estimates.get(kernel)
        if cost is None:
            workspace_bytes = self.likely_bytes(kernel)
            workspace_bytes += 0 if self.measures else kernel.accumulator_bytes
            cost = Cost(self.estimate(kernel), workspace_bytes, kernel.flops, guessed=True)
            self._estimates[kernel] = cost
        return cost

    def knows(self, kernel: Kernel) -> bool:
        """Whether the kernel's workspace has been measured, or guessed."""
        return kernel in self._costs

    def estimate(self, kernel: Kernel) -> float:
        """The roofline's seconds."""
        half = any(x.dtype in (torch.float16, torch.bfloat16) for x in kernel.layouts)
        return self.roofline.seconds(kernel.flops, kernel.moved_bytes, half)

    def likely_bytes(self, kernel: Kernel) -> int:
        """A low estimate of the kernel's workspace, for which it need not run."""
        return likely_workspace_bytes(kernel, runs_here=self.measures)

    def lend(self, tensors: Iterable[object]) -> None:
        """Let measuring use these weights and inputs as operands, instead of allocating more."""
        for x in tensors:
            if type(x) in (nn.Parameter, Tensor) and _can_be_lent(x):  # type: ignore[arg-type]
                self._lent[_key(x)] = x  # type: ignore[arg-type, assignment]

    def allocated_bytes(self, nbytes: int) -> int:
        """What the allocator takes for a storage of this size, at the least."""
        return self.rounding.requested_bytes(nbytes)

    def scales(self, kernel: Kernel) -> bool:
        """Whether the kernel's workspace at other sizes follows from this one, unmeasured."""
        if not self.measures:
            return True
        cost = self[kernel]
        simple = (kernel.is_simple or kernel.packet is None) and bool(self.measurements.get(kernel))
        fixed_bytes = max(_SCALAR_BYTES, self._drawing_bytes(kernel))
        return simple and cost.workspace_bytes <= fixed_bytes and not cost.surplus_bytes

    def measure(
        self,
        kernels: Iterable[Kernel],
        limit_bytes: float,
        timed: bool = True,
        required: bool = False,
    ) -> int:
        """Measure the kernels that are new, if their tensors take at most `limit_bytes`.

        Without `timed` a kernel runs once, for its memory alone. A kernel that fails gets a guessed
        workspace, and so does one that is too large if it is `required`. Returns the most memory
        that measuring one kernel took.
        """
        distinct = dict.fromkeys(kernels)
        new = [k for k in distinct if k not in self.measurements or (timed and k in self._untimed)]
        if not self.measures or not new:
            return 0
        self._forget_the_oldest()
        taken_bytes = 0
        room_bytes = limit_bytes if limit_bytes < math.inf else self._unavoidable_bytes(distinct)
        with _measuring_thread(self.device) as run:
            for kernel in new:
                operands = self._fewest_operands(kernel)
                most_bytes = room_bytes if _has_no_workspace(kernel) else limit_bytes
                most_bytes -= self.likely_bytes(kernel)
                if operands.nbytes <= most_bytes and not is_capturing(self.device):
                    operands = operands.apart_within(room_bytes * timed)
                    run(self._measure, operands, timed)
                    taken_bytes = max(taken_bytes, operands.nbytes + self[kernel].workspace_bytes)
                elif required and kernel not in self.measurements:
                    self._note(operands, None)
        return taken_bytes

    def _fewest_operands(self, kernel: Kernel) -> Operands:
        return Operands(kernel, self._borrowed(kernel), shared=True)

    def _unavoidable_bytes(self, kernels: Iterable[Kernel]) -> int:
        """Memory that any plan needs: the tensors of the largest kernel that is not elementwise."""
        others = (kernel for kernel in kernels if not kernel.is_pointwise)
        return max((self._fewest_operands(kernel).nbytes for kernel in others), default=0)

    def _measure(self, operands: Operands, timed: bool) -> None:
        kernel = operands.kernel
        try:
            found = self._measurement(operands, timed) if accepts_made_up(kernel) else None
        except torch.OutOfMemoryError:  # there may be room another time
            return self._note(operands, self.measurements.get(kernel))
        self.measurements[kernel] = found
        self._untimed.pop(kernel, None)
        if not timed:
            self._untimed[kernel] = None
        return self._note(operands, found)

    def _measurement(self, operands: Operands, timed: bool) -> Measurement | None:
        """Measure a kernel. A timed result that another process could reuse is cached on disk."""
        device = operands.kernel.accelerator or self.device  # a model may span several
        if not timed or is_autotuned(operands.kernel):
            return measure(operands, device, timed)
        key = digest(self._setting, _device_name(device), operands.kernel)
        found = _measurements.get(key)
        if found is None:
            found = measure(operands, device, timed)
            if found and found.workspace_bytes is not None and is_itemized(device):
                _measurements.put(key, found)
        return found

    def _note(self, operands: Operands, found: Measurement | None) -> None:
        kernel, workspace_bytes = operands.kernel, found.workspace_bytes if found else None
        taken_bytes = self._guess(operands) if workspace_bytes is None else workspace_bytes
        self.revision += 1
        self._costs[kernel] = Cost(
            seconds=found.seconds if found and found.seconds is not None else self.estimate(kernel),
            workspace_bytes=max(taken_bytes, self._drawing_bytes(kernel)),
            flops=kernel.flops,
            surplus_bytes=found.surplus_bytes if found and any(found.surplus_bytes) else (),
            guessed=workspace_bytes is None,
        )

    def _guess(self, operands: Operands) -> int:
        """A workspace as large as the kernel's own tensors, unless it is known to need none."""
        kernel = operands.kernel
        return 0 if kernel.is_simple else max(operands.apart.nbytes, self.likely_bytes(kernel))

    def _drawing_bytes(self, kernel: Kernel) -> int:
        """What a random kernel needs on a CPU, to save its generator's state."""
        call = Call(kernel.func, kernel.args, dict(kernel.kwargs), ())
        return COMPARED_BYTES if self.device.type == "cpu" and is_random(call) else 0

    def _forget_the_oldest(self) -> None:
        while len(self._untimed) > _MOST_UNTIMED:
            kernel = next(iter(self._untimed))
            del self._untimed[kernel], self.measurements[kernel], self._costs[kernel]

    def _borrowed(self, kernel: Kernel) -> dict[Layout, Tensor]:
        """The lent tensors that the kernel can read in place of made-up operands."""
        found = {layout: self._lent_for(layout) for layout in borrowable(kernel)}
        return {layout: tensor for layout, tensor in found.items() if tensor is not None}

    def _lent_for(self, layout: Layout) -> Tensor | None:
        """A tensor of the operand's size, or else one of which the operand could be a slice.

        A few rows of an image reach across nearly all of it, and so would a made-up operand.
        """
        span_bytes, kind = layout.span_bytes, layout[3:]
        if (exact := self._lent.get(key := (span_bytes, *kind))) is not None and _key(exact) == key:
            return exact
        strides = {stride for n, stride in zip(layout.shape, layout.strides, strict=True) if n > 1}
        alike = (x for x in self._lent.values() if strides.issubset(x.stride()))
        return next((x for x in alike if _key(x)[1:] == kind and _key(x)[0] > span_bytes), None)

    @cached_property
    def _setting(self) -> str:
        """A digest of everything but the kernel that a measurement depends on."""
        return digest(
            source_digest(Path(__file__).parent),
            platform.machine(),
            torch.backends.cpu.get_cpu_capability(),
            torch.__version__,
            backend_settings(),
            self.rounding,
        )


@contextlib.contextmanager
def _measuring_thread(device: torch.device) -> Iterator[Callable[..., Any]]:
    """Yields `run(function, *args)`, which calls a function on the right thread for measuring.

    On an accelerator that is the caller's, since libraries keep a device, a stream and a workspace
    for each thread. On a CPU it is a new one: allocations are seen only by a profiler, and the user
    may be running one already.
    """
    if device.type != "cpu":
        yield lambda function, *args: function(*args)
        return
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result()


def _has_no_workspace(kernel: Kernel) -> bool:
    """Whether it is elementwise on a GPU. On a CPU such a kernel may copy an operand to cast it."""
    return kernel.is_pointwise and kernel.accelerator is not None


def _can_be_lent(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_floating_point() and 0 not in tensor.stride()


def _key(tensor: Tensor) -> tuple[int, torch.dtype, torch.device]:
    """What a lent tensor is looked up by. A cast, a move or FSDP's freeing changes it."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()), tensor.dtype, tensor.device


@cache
def _device_name(device: torch.device) -> str:
    if device.type in ("cpu", "meta"):
        return device.type.upper()
    return torch.get_device_module(device).get_device_name(device)
