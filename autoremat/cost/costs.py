"""The cost of each kernel: measured where the device is at hand, and estimated otherwise."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from autoremat._torch import OpOverload
from autoremat.cache import Cache, digest, source_digest
from autoremat.capture.ir import Layout, leaves
from autoremat.capture.operators import may_write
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
        self._weights: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def __getitem__(self, kernel: Kernel) -> Cost:
        """The measured cost if `measure` got one, and otherwise the roofline's."""
        if (cost := self._costs.get(kernel)) is None:
            cost = self._costs[kernel] = self._cost(kernel)
        return cost

    def estimate(self, kernel: Kernel) -> float:
        """The roofline's seconds."""
        half = any(x.dtype in (torch.float16, torch.bfloat16) for x in kernel.layouts)
        return self.roofline.seconds(kernel.flops, kernel.moved_bytes, half)

    def lend(self, tensors: Iterable[object]) -> None:
        """Let measuring read the weights among these, since a frozen one may exceed the budget."""
        for x in tensors:
            if type(x) is nn.Parameter and x.layout == torch.strided and x.is_floating_point():
                self._weights[_key(x)] = x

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
                    borrowed = self._borrowed(kernel)
                    own_bytes = sum(x.span_bytes for x in kernel.layouts)
                    if own_bytes - sum(x.span_bytes for x in borrowed) <= limit_bytes:
                        found = thread.submit(self._measurement, kernel, setting, borrowed).result()
                        self.measurements[kernel] = found
                        self._costs.pop(kernel, None)
        finally:
            generator.set_state(state)

    def _measurement(
        self, kernel: Kernel, setting: str, borrowed: dict[Layout, Tensor]
    ) -> Measurement | None:
        key = digest(setting, kernel)
        found = _measurements.get(key)
        if found is None and (found := measure(kernel, self.device, borrowed)):
            _measurements.put(key, found)
        return found

    def _cost(self, kernel: Kernel) -> Cost:
        if found := self.measurements.get(kernel):
            return Cost(found.seconds, found.workspace_bytes, kernel.flops)
        return Cost(self.estimate(kernel), 0, kernel.flops)

    def _borrowed(self, kernel: Kernel) -> dict[Layout, Tensor]:
        """Weights that the kernel can read in place of made-up operands."""
        if isinstance(kernel.func, OpOverload) and may_write(kernel.func):
            return {}
        operands = (x for x in leaves(kernel.args) if type(x) is Layout)
        found = {x: self._weights.get((x.span_bytes, x.dtype, x.device)) for x in operands}
        return {
            layout: weight.detach()
            for layout, weight in found.items()
            if weight is not None and _key(weight) == (layout.span_bytes, *layout[3:])
        }


def _key(weight: Tensor) -> tuple[int, torch.dtype, torch.device]:
    """It changes when a weight is cast or moved, or when FSDP frees its storage."""
    return min(weight.nbytes, weight.untyped_storage().nbytes()), weight.dtype, weight.device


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
