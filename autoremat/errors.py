"""The errors that autoremat defines."""

from __future__ import annotations


class BudgetError(RuntimeError):
    """No plan fits the budget. A budget of `minimum_bytes` would do."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class Untraceable(Exception):
    """The step cannot be captured as one graph. The message says why."""
