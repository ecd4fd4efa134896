"""Restores shared state after an error or Ctrl-C, wherever that interrupts the code.

A `finally` block is not enough, because an interrupt can land inside it, or between a change and
the `try` that guards it. So the way to undo a change is first put on a per-thread list, and is
removed only after it has run. A block that ends also undoes whatever the blocks inside it left.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Pending(threading.local):
    def __init__(self) -> None:
        self.blocks: list[undoing] = []


_pending = _Pending()


class undoing:
    """A block at whose end `undo(*args)` is called. Make the change itself inside the block.

    `undo` may be called when the change was only partly made, or twice, and must not raise. If an
    interrupt lands in a block's own exit, only an enclosing block can finish the job. So surround
    the outermost block with a bare `undoing()`.
    """

    def __init__(self, undo: Callable[..., object] | None = None, *args: Any) -> None:
        self._undo, self._args = undo, args

    def __enter__(self) -> None:
        _pending.blocks.append(self)

    def __exit__(self, *_: object) -> None:
        blocks = _pending.blocks
        while self in blocks:  # an enclosing block may have undone this one already
            if (last := blocks[-1])._undo is not None:
                last._undo(*last._args)
            blocks.pop()


@contextlib.contextmanager
def holding(lock: Any) -> Iterator[None]:
    """A block under a `threading.RLock`, which the outermost `undoing` releases at the latest."""
    if lock._is_owned():
        yield
        return
    with undoing(_release, lock):
        lock.acquire()
        yield


def _release(lock: Any) -> None:
    if lock._is_owned():
        lock.release()


def locked(lock: Any, action: Callable[..., Result], *args: Any) -> Result:
    """`action(*args)` under a `threading.RLock`, which no interrupt can leave held."""
    if lock._is_owned():
        return action(*args)
    try:
        with lock:
            return action(*args)
    finally:
        if lock._is_owned():
            lock.release()
