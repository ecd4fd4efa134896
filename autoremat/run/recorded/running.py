"""Gives code inside a recorded forward pass access to that pass."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autoremat.support.undo import undoing

if TYPE_CHECKING:
    from autoremat.run.recorded.passes import RecordedPass


class _Running(threading.local):
    run: RecordedPass | None = None


_running = _Running()


def running_pass() -> RecordedPass | None:
    """The pass whose forward this thread is in, unless that has stepped `aside`."""
    return _running.run


@contextlib.contextmanager
def as_running(run: RecordedPass | None) -> Iterator[None]:
    with undoing(setattr, _running, "run", _running.run):
        _running.run = run
        yield


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Turn off the running pass's tape, saved-tensor hooks and takeover of checkpoints.

    The tape takes what is made meanwhile for an input of the step.
    """
    run = running_pass()
    with contextlib.nullcontext() if run is None else run.suspended():
        yield
