"""The few functions, other than operators, that generated regions call. They need only torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def get_random_state(device: torch.device) -> torch.Generator:
    return default_generator(device).clone_state()


def set_random_state(device: torch.device, state: torch.Generator) -> None:
    default_generator(device).set_state(state.get_state())


def for_chunks(body: Callable[..., None], rows: int, chunks: int, *operands: Any) -> None:
    """Call `body(start, rows, *operands)` on at most `chunks` runs of consecutive rows."""
    chunk_rows = max(1, -(-rows // chunks))
    for start in range(0, rows, chunk_rows):
        body(start, min(chunk_rows, rows - start), *operands)


def zero_if_unused(gradient: torch.Tensor, kept: dict[str, Any], outputs: tuple[int, ...]) -> None:
    """Zero what flows from `outputs` alone, if none of them was given a gradient."""
    if kept["given"].isdisjoint(outputs):
        gradient.zero_()
