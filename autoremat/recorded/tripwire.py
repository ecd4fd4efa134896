"""Notices code that reaches a tensor's memory behind the dispatcher's back.

An extension, a raw Triton kernel and NumPy all begin by asking for a writable pointer. A storage
marked copy-on-write loses the mark when they do, and since it has no twin nothing is copied.
"""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from autoremat._torch import is_copy_on_write, lazy_clone
from autoremat.recorded.storages import as_bytes

_SAMPLE_STRIDES = (1, 3, 7)  # one sum alone would miss a permutation


def arm(tensor: Tensor) -> bool:
    """Returns False for memory that PyTorch does not own, which is always within reach."""
    try:
        lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def disarm(storage: UntypedStorage) -> None:
    storage.data_ptr()


def tripped(tensor: Tensor) -> bool:
    return not is_copy_on_write(tensor)


def checksum(storage: UntypedStorage) -> Tensor:
    """Tells a read from a write after the wire has tripped. It stays on the storage's device."""
    data = as_bytes(storage)
    whole = len(data) - len(data) % 8
    words = data[:whole].view(torch.int64)
    return torch.stack([data[whole:].sum(), *(words[::step].sum() for step in _SAMPLE_STRIDES)])
