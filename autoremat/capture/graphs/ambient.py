"""The global settings that decide which kernels a forward pass calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION = {
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@dataclass(frozen=True)
class Ambient:
    """A snapshot of those settings, to trace or run a graph under after its call has ended."""

    autocast: tuple[tuple[str, torch.dtype, bool, bool], ...]
    attention: tuple[SDPBackend, ...]

    @classmethod
    def now(cls, device: torch.device) -> Ambient:
        cached = torch.is_autocast_cache_enabled()
        autocast = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cached)
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        )
        return cls(autocast, tuple(kind for kind, enabled in _ATTENTION.items() if enabled()))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """A context with these settings and with gradients on, for use in a backward pass."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(sdpa_kernel(list(self.attention)))
            for settings in self.autocast:
                stack.enter_context(torch.autocast(*settings))
            yield
