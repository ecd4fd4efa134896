"""Keeps the cyclic garbage collector away from work that makes many small objects."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

from autoremat.support.undo import undoing

_NEVER = 1 << 30

_has_frozen = threading.Event()
"""Set once the program is seen to use `gc.freeze`. Asking again would count all those objects."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A block without collections, which would make planning a quarter slower."""
    with undoing(_resume_collector, gc.isenabled()):
        gc.disable()
        yield


@contextlib.contextmanager
def nothing_promoted() -> Iterator[None]:
    """Only the youngest generation is collected meanwhile.

    A tape's objects die with its backward pass. If they reached the oldest generation first, every
    few steps would set off a search of the whole process.
    """
    thresholds = gc.get_threshold()
    if thresholds[1] == _NEVER or not gc.isenabled():  # another thread may be in such a block
        yield
        return
    gc.collect(1)  # the one that earlier blocks have put off
    with undoing(gc.set_threshold, *thresholds):
        gc.set_threshold(thresholds[0], _NEVER)
        yield


def _resume_collector(enabled: bool) -> None:
    gc.collect(0)  # Dynamo's garbage holds the calling frames, and so would hold their outputs
    if _has_frozen.is_set() or gc.get_freeze_count():
        _has_frozen.set()
    else:  # move the new objects to the oldest generation
        gc.freeze()
        gc.unfreeze()
    if enabled:
        gc.enable()
