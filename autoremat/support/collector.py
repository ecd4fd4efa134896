"""Pauses the cyclic garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from autoremat.support.undo import undoing


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A block without collections, which would make planning a quarter slower."""
    with undoing(_resume_collector, gc.isenabled()):
        gc.disable()
        yield


def _resume_collector(enabled: bool) -> None:
    gc.collect(0)  # Dynamo's garbage holds the calling frames, and so would hold their outputs
    if not gc.get_freeze_count():  # move the new objects to the oldest generation
        gc.freeze()
        gc.unfreeze()
    if enabled:
        gc.enable()
