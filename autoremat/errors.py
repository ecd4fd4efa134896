"""The errors that autoremat defines, and how its messages name a module."""

from __future__ import annotations

from pathlib import PurePath


class BudgetError(RuntimeError):
    """No plan fits the budget. A budget of `minimum_bytes` would do."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class Untraceable(Exception):
    """The step cannot be captured as one graph. The message says why."""


def module_phrase(path: str, source: str = "") -> str:
    """A module as a message names it, with the line `source` but not that file's folders."""
    module = f"`{path}`" if path else "the top module"
    return f"{module} at {PurePath(source).name}" if source else module
