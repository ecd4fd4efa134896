"""Keeps a trace from leaving settings behind, whether it fails or is interrupted."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autoremat.support.undo import undoing


class Modes(NamedTuple):
    """A snapshot of the thread's settings that `with` blocks change, such as the grad mode."""

    gradients: bool
    autocast_depth: int
    autocast_cache: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def now(cls) -> Modes:
        torch.autocast_increment_nesting()
        depth = torch.autocast_decrement_nesting()
        autocast = tuple(
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda", "mps", "xpu")
        )
        return cls(torch.is_grad_enabled(), depth, torch.is_autocast_cache_enabled(), autocast)

    def restore(self) -> None:
        torch.set_grad_enabled(self.gradients)
        excess = Modes.now().autocast_depth - self.autocast_depth
        change = (
            torch.autocast_decrement_nesting if excess > 0 else torch.autocast_increment_nesting
        )
        for _ in range(abs(excess)):
            change()
        torch.set_autocast_cache_enabled(self.autocast_cache)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.clear_autocast_cache()  # of the casts of fake weights


def modes_restored() -> undoing:
    return undoing(Modes.now().restore)


class _OwnMessages:
    """Picks out one thread's log records, and its warnings from one package."""

    def __init__(self, package: str) -> None:
        self.package, self.thread = package, threading.current_thread()

    def match(self, module: str) -> bool:
        """Lets this object stand for the compiled pattern in a warning filter."""
        return threading.current_thread() is self.thread and module.startswith(self.package)

    def filter(self, _record: logging.LogRecord) -> bool:
        return threading.current_thread() is not self.thread


@contextlib.contextmanager
def quiet(package: str, loggers: Sequence[logging.Logger]) -> Iterator[None]:
    """Silence a package's warnings and some loggers, in this thread.

    `warnings.catch_warnings` would undo what other threads do to the filters meanwhile.
    """
    own = _OwnMessages(package)
    rule = "ignore", None, Warning, own, 0
    filters: Any = warnings.filters

    def undo() -> None:
        for logger in loggers:
            logger.removeFilter(own)
        present: Any = warnings.filters  # another thread may have swapped in a copy
        for each in (filters, present):
            with contextlib.suppress(ValueError):
                each.remove(rule)

    with undoing(undo):
        filters.insert(0, rule)
        for logger in loggers:
            logger.addFilter(own)
        yield
