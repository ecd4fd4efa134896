"""Learns whether a caller holds what is returned beside the loss, such as a key-value cache.

A plan that counts on their being dropped has their memory for the backward pass. If they turn out
to be held, that pass runs the forward pass again under another plan. So the guess is made only
where it is needed, or has been seen to be right.
"""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from autoremat.capture.graphs.outputs import Outputs, Seeds
from autoremat.ir.calls import Ref
from autoremat.ir.step import Step, evaluator

_NOTICEABLE = 20  # they matter if so many of them are as large as the budget
_SMALLEST_BYTES = 1 << 19


class ByProducts:
    """The outputs beside a step's losses, and whether the caller has been seen to hold them."""

    def __init__(self, step: Step, outputs: Outputs) -> None:
        self._outputs = outputs
        tensors = {at: x.value for at, x in enumerate(step.outputs) if type(x) is Ref}
        self._values = {at: value for at, value in tensors.items() if not value.external}
        self._nbytes: dict[tuple[int, ...], int] = {}
        self.held: bool | None = None
        """None until a backward pass has shown it. Once they have been held, it stays True."""

    def positions(self, seeds: Seeds) -> tuple[int, ...]:
        """Their output positions. There are none unless all gradients come from losses."""
        if not seeds.roots or not seeds.roots <= self._outputs.scalars:
            return ()
        return tuple(at for at, value in self._values.items() if value.layout.shape)

    def matter(self, sizes: Mapping[sympy.Symbol, int], beside_bytes: int) -> bool:
        """Whether they are large enough, compared with `beside_bytes`, to change a plan."""
        if (key := tuple(sizes.values())) not in self._nbytes:
            evaluate, values = evaluator(sizes), set(self._values.values())
            self._nbytes = {key: sum(evaluate(value.nbytes) for value in values)}
        return self._nbytes[key] >= max(beside_bytes // _NOTICEABLE, _SMALLEST_BYTES)
