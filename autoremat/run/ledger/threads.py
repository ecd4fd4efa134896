"""A ledger for each thread that trains a model."""

from __future__ import annotations

import threading

from autoremat.compat import _torch
from autoremat.run.ledger.ledger import Ledger


class _Own(threading.local):
    def __init__(self) -> None:
        self.ledger = Ledger()


class Ledgers:
    """Threads run steps of their own, and one must not drop what another's backward is reading."""

    def __init__(self) -> None:
        self._own = _Own()
        self.latest = self._own.ledger
        """The ledger of the latest training call."""

    def current(self) -> Ledger:
        """A call inside a backward pass continues a step, although autograd's thread makes it."""
        return self._own.ledger if _torch.graph_task_id() == -1 else self.latest
