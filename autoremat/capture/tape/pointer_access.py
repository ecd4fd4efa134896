"""Notices code that reaches a tensor's memory without going through the dispatcher.

An extension, a raw Triton kernel and NumPy all begin by asking for a writable pointer. A storage
that is marked copy-on-write loses the mark when they do. No other storage shares its data, so
nothing is copied.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, UntypedStorage

from autoremat.compat._torch import is_copy_on_write, lazy_clone


def arm(tensor: Tensor) -> bool:
    """Mark the tensor. False if PyTorch does not own its memory, which others may then edit."""
    try:
        lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def disarm(storage: UntypedStorage) -> None:
    storage.data_ptr()


is_armed: Callable[[Tensor], bool] = is_copy_on_write
"""False once anything has asked for a writable pointer."""
