"""The budget "auto": what a device has free, less what training will take beside the step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from autoremat.compat.free_memory import free_bytes


class Limits(NamedTuple):
    usual_bytes: int
    utmost_bytes: int
    """How far the budget goes for a step that has no smaller plan."""


def auto_limits(
    device: torch.device, trainable_bytes: int, weights: Iterable[Tensor] = ()
) -> Limits:
    """For a step on `device`, and on any other of its kind that holds some of `weights`.

    A budget bounds the sum over devices, and a plan may keep all of that on the fullest one.
    """
    elsewhere: Counter[torch.device] = Counter()
    for weight in weights:
        if weight.device.type == device.type and weight.device != device:
            elsewhere[weight.device] += weight.nbytes if weight.requires_grad else 0
    trained = {device: max(0, trainable_bytes - elsewhere.total()), **elsewhere}
    rooms = [(free_bytes(each), nbytes) for each, nbytes in trained.items()]
    return Limits(
        min(auto_bytes(*room) for room in rooms), min(_utmost_bytes(*room) for room in rooms)
    )


def auto_bytes(available_bytes: int, trainable_bytes: int) -> int:
    """Leaves room for Adam's two moments, for accumulated gradients and for fragmentation.

    With changing sizes, CUDA's allocator has been seen to fail on a device that was 88% full.
    """
    return max(0, int(available_bytes * 0.8) - 3 * trainable_bytes)


def _utmost_bytes(available_bytes: int, trainable_bytes: int) -> int:
    return max(0, int(available_bytes * 0.9) - 2 * trainable_bytes)
