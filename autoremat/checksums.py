"""Notices the edits that a version counter misses: through `.data`, NumPy or a raw pointer.

Eager's backward pass would pair an edited weight with the activations of the old one. A
recomputation would make them from the new one, and silently give other gradients.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from autoremat import _torch

_EDITED = (
    "A weight or input of shape {shape} has been modified since the forward pass, through `.data` "
    "or through memory that it shares with NumPy. Recomputation reads it, so change it only after "
    "the backward pass."
)
_STRIDES = (1, 3, 7)  # one sum alone would miss a permutation


def checksum(storage: UntypedStorage) -> Tensor:
    """A few integers on the storage's device, found without a copy or a wait."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(data) - len(data) % 8
    words = data[:whole].view(torch.int64)
    return torch.stack([data[whole:].sum(), *(words[::step].sum() for step in _STRIDES)])


class Checksums:
    """Of some storages as they are now. Each comes with the shape by which an error names it."""

    def __init__(self, storages: Iterable[tuple[UntypedStorage, tuple[int, ...]]]) -> None:
        self._groups: dict[torch.device, list[tuple[UntypedStorage, tuple[int, ...]]]] = {}
        for storage, shape in storages:
            self._groups.setdefault(storage.device, []).append((storage, shape))
        self._sums = self._take()

    def verify(self) -> None:
        """Raises `RuntimeError` if one has changed. This waits for each device once."""
        for device, sums in self._take().items():
            with _torch.no_function_modes(), _torch.no_dispatch_modes():
                changed = (sums != self._sums[device]).any(1).tolist()
            if any(changed):
                shape = self._groups[device][changed.index(True)][1]
                raise RuntimeError(_EDITED.format(shape=list(shape)))

    def _take(self) -> dict[torch.device, Tensor]:
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            return {
                device: torch.stack([checksum(storage) for storage, _ in group])
                for device, group in self._groups.items()
            }
