"""The interface that traced and recorded forward passes share, for counting and freeing memory."""

from __future__ import annotations

from typing import Protocol

from torch import UntypedStorage

CLEARED = (
    "This backward pass needs checkpoints that clear_checkpoints() dropped. "
    "Run the forward pass again."
)


class Checkpoints(Protocol):
    """What one forward pass keeps for its backward pass."""

    def held_bytes(self) -> int: ...

    def storages(self) -> set[UntypedStorage]: ...

    def shed(self) -> object:
        """Drop what can be computed again."""

    def clear(self) -> None:
        """Drop it all. A backward pass then raises `RuntimeError(CLEARED)`."""
