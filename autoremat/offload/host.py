"""Copies between a device and pinned host memory, on a stream beside the computation."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch
from torch import Tensor

from autoremat.compat.free_memory import free_bytes
from autoremat.offload.transfers import Link

_PROBE_BYTES = 16 << 20
_HOST_SHARE = 0.5  # of free host memory, shared among the devices


class Parcel:
    """A tensor's storage on its way to the host and back. Each copy is followed by one `wait`."""

    def __init__(self, tensor: Tensor) -> None:
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device
        source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._host = _pinned(len(source))
        self._copy(self._host, source, held=source)

    def fetch(self) -> Tensor:
        """Starts the copy back. The tensor that this returns is valid after `wait`."""
        target = torch.empty_like(self._host, device=self._device, pin_memory=False)
        self._copy(target, self._host, held=target)
        tensor = target.new_empty(0, dtype=self._dtype)
        return tensor.set_(target.untyped_storage(), *self._layout)

    def wait(self) -> None:
        """Holds later kernels back until the copy has ended, so that they may reuse its memory."""
        if copying := vars(self).pop("_copying", None):
            stream, event, _ = copying
            stream.wait_event(event)

    __del__ = wait  # a pass may be abandoned in the middle of a copy

    def _copy(self, target: Tensor, source: Tensor, held: Tensor) -> None:
        backend = torch.get_device_module(self._device)
        main, side = backend.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(main)
        with backend.stream(side):
            target.copy_(source, non_blocking=True)
        self._copying = main, side.record_event(), held


def link_to_host(device: torch.device) -> Link | None:
    """None where the device's memory is the host's."""
    if device.type != "cuda":
        return None
    host_bytes = _HOST_SHARE * free_bytes(torch.device("cpu")) / torch.cuda.device_count()
    return Link(_bytes_per_second(device), int(host_bytes))


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    host = _pinned(_PROBE_BYTES)
    there = host.to(device)

    def round_trip_seconds() -> float:
        start = time.perf_counter()
        there.copy_(host.copy_(there))  # both block until they have ended
        return time.perf_counter() - start

    return 2 * _PROBE_BYTES / min(round_trip_seconds() for _ in range(3))


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _pinned(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
