"""Notices code that reaches a tensor's memory behind the dispatcher's back.

An extension, a raw Triton kernel and NumPy all begin by asking for a writable pointer. A storage
marked copy-on-write loses the mark when they do, and since it has no twin nothing is copied.
"""

from __future__ import annotations

from torch import Tensor, UntypedStorage

from autoremat.compat._torch import is_copy_on_write, lazy_clone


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
