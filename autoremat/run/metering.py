"""Measures a call that runs as it was written, and tells from earlier calls whether it will fit."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.opaque import Watch
from autoremat.capture.tape.storages import is_dense
from autoremat.compat.intercept import intercepted
from autoremat.cost.costs import Costs

_MOST_PEAKS = 32


class CallMeter(Watch):
    """Calls `stop(needed_bytes)` before the first allocation that would exceed `budget_bytes`.

    It counts from `taken_bytes`. Any of the `held` tensors that the call frees gives its bytes
    back, as when a key-value cache replaces its keys with longer ones.
    """

    def __init__(
        self,
        costs: Costs,
        budget_bytes: int,
        stop: Callable[[int], int],
        held: Sequence[Tensor],
        taken_bytes: int,
    ) -> None:
        super().__init__(costs, budget_bytes, stop)
        for tensor in {x.untyped_storage(): x for x in held if is_dense(x, fake=False)}.values():
            self.admit(tensor, external=False)
        self._live_bytes = taken_bytes

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """FSDP gathers and frees weights by resizing their storages, which is not dispatched."""
        with intercepted(torch.UntypedStorage, "resize_", self._resize), self:
            yield

    def _resize(self, resize: Any, storage: UntypedStorage, nbytes: int) -> Any:
        self._require(nbytes)
        self._live_bytes += nbytes - storage.nbytes()
        return resize(storage, nbytes)


class Peaks:
    """The peaks of the latest calls, measured or predicted."""

    def __init__(self) -> None:
        self._known: deque[tuple[Hashable, Inputs, int]] = deque(maxlen=_MOST_PEAKS)

    def add(self, inputs: Inputs, peak_bytes: int, for_any_options: bool = False) -> None:
        self._known.appendleft((None if for_any_options else _options(inputs), inputs, peak_bytes))

    def show_a_fit(self, inputs: Inputs, budget_bytes: int) -> bool:
        """Whether an earlier peak, scaled to these inputs, is within the budget."""
        return any(
            peak_bytes * max(growth, growth**2) <= budget_bytes  # squared, as for attention
            for growth, peak_bytes in self._alike(inputs)
        )

    def show_an_excess(self, inputs: Inputs, budget_bytes: int) -> bool:
        """Whether a call that was no larger has exceeded the budget."""
        return any(growth >= 1 and peak > budget_bytes for growth, peak in self._alike(inputs))

    def _alike(self, inputs: Inputs) -> Iterator[tuple[float, int]]:
        """For each call of the same form, how much larger this one is, and that one's peak."""
        options, ranks = _options(inputs), list(map(len, inputs.sizes))
        for known_options, known, peak_bytes in list(self._known):
            if known_options in (None, options) and list(map(len, known.sizes)) == ranks:
                yield _growth(inputs, known), peak_bytes


def _options(inputs: Inputs) -> Hashable:
    """All but the sizes. Of a number only its truth counts, as it may be a token's position."""
    return inputs.kind, *(bool(x) if isinstance(x, int | float) else x for x in inputs.options)


def _growth(inputs: Inputs, known: Inputs) -> float:
    """How much larger a call is at most. A size that shrinks does not offset one that grows."""

    def of_one(new: tuple[int, ...], old: tuple[int, ...]) -> float:
        ratios = [size / max(1, before) for size, before in zip(new, old, strict=True)]
        return math.prod([ratio for ratio in ratios if ratio > 1] or ratios)

    pairs = set(zip(inputs.sizes, known.sizes, strict=True))
    return max((of_one(*pair) for pair in pairs if pair[0]), default=1.0)
