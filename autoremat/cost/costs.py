"""The cost of each kernel: measured where the device is at hand, and estimated otherwise."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from autoremat.cache import Cache, digest, source_digest
from autoremat.cost.devices import ROOFLINES, Roofline
from autoremat.cost.kernel import Kernel
from autoremat.cost.measure import Measurement, measure
from autoremat.rewrite.primitives import default_generator

_measurements = Cache("kernels", Measurement)


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    workspace_bytes: int
    flops: int


class Costs:
    """Costs kernels for `device`, or for `stand_in` without running anything."""

    def __init__(self, device: torch.device, stand_in: Roofline | None = None) -> None:
        self.device = device
        self.measures = stand_in is None
        self.roofline = stand_in or ROOFLINES["cpu" if device.type == "cpu" else "h100"]
        self.name = stand_in.name if stand_in else _device_name(device)
        self.measurements: dict[Kernel, Measurement | None] = {}
        self._costs: dict[Kernel, Cost] = {}

    def __getitem__(self, kernel: Kernel) -> Cost:
        """The measured cost if `measure` got one, and otherwise the roofline's."""
        if (cost := self._costs.get(kernel)) is None:
            cost = self._costs[kernel] = self._cost(kernel)
        return cost

    def allocated_bytes(self, nbytes: int) -> int:
        """What the allocator takes for a storage of this size."""
        return nbytes + -nbytes % self.roofline.allocation_bytes

    def measure(self, kernels: Iterable[Kernel], limit_bytes: float) -> None:
        """Measure the kernels that are new, except those whose tensors exceed `limit_bytes`."""
        new = [k for k in dict.fromkeys(kernels) if k not in self.measurements]
        if not self.measures or not new:
            return
        generator = default_generator(self.device)
        state = generator.get_state()
        setting = _setting(self.name)
        try:
            with ThreadPoolExecutor(1) as thread:
                for kernel in new:
                    if sum(layout.span_bytes for layout in kernel.layouts) <= limit_bytes:
                        found = thread.submit(self._measurement, kernel, setting).result()
                        self.measurements[kernel] = found
                        self._costs.pop(kernel, None)
        finally:
            generator.set_state(state)

    def _measurement(self, kernel: Kernel, setting: str) -> Measurement | None:
        key = digest(setting, kernel)
        found = _measurements.get(key)
        if found is None and (found := measure(kernel, self.device)):
            _measurements.put(key, found)
        return found

    def _cost(self, kernel: Kernel) -> Cost:
        flops = kernel.flops
        if found := self.measurements.get(kernel):
            return Cost(found.seconds, found.workspace_bytes, flops)
        half = any(x.dtype in (torch.float16, torch.bfloat16) for x in kernel.layouts)
        return Cost(self.roofline.seconds(flops, kernel.moved_bytes, half), 0, flops)


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def _setting(device_name: str) -> str:
    """A digest of everything but the kernel that a measurement depends on."""
    backends = torch.backends
    return digest(
        source_digest(Path(__file__).parent),
        device_name,
        platform.machine(),
        backends.cpu.get_cpu_capability(),
        torch.__version__,
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        backends.cuda.matmul.fp32_precision,
        backends.mkldnn.enabled,
        (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
    )
