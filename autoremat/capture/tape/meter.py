"""Records the calls of a backward pass, real or fake, and the memory that they hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.recorder import Recorder
from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import CONSTANTS
from autoremat.compat._higher_order import HigherOrderOperator, InsideMode, is_faking
from autoremat.cost.costs import Costs
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Call, Value
from autoremat.ir.operators import traits_of

aten = torch.ops.aten

Levels = list[tuple[Call, int]]
"""Calls, each with the new bytes that exist while it runs."""

# Under a dispatch mode some formulas call these on a new tensor, where they would write into it.
_REALLY_IN_PLACE = {aten.scatter_add, aten.scatter, aten.index_add, aten.index_put, aten.put}
_ZEROS = {aten.zeros, aten.new_zeros, aten.zeros_like}


def allocation_bytes(call: Call, costs: Costs, free_bytes: float) -> int | None:
    """What a call is about to allocate, found by running it on made-up data within `free_bytes`.

    It has no results yet, so its measured workspace includes them.
    """
    kernel = Kernel.of(call)
    costs.measure([kernel], free_bytes, timed=False)
    known = costs.knows(kernel) and not costs[kernel].guessed
    return costs[kernel].workspace_bytes if known else None


class Meter(Recorder, InsideMode):
    """Sees through tensor subclasses and higher-order operators, and holds none of the operands."""

    def __init__(self, fake: bool) -> None:
        super().__init__()
        self._fake = fake
        self._origin: dict[Value, Value] = {}
        """The first version of each storage that was written in place."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            return self.follow(func, args, kwargs)
        if storages.has_subclass(types):
            return NotImplemented
        if storages.takes_nested(args):
            return self.follow_nested(func, args, kwargs)
        if (traits := traits_of(func)).decomposed:
            return self._decomposed(func, args, kwargs)
        if traits.silent or (is_faking() and not self._fake):
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def values(self, tensors: Sequence[Tensor | None]) -> list[Value]:
        """The storages behind these tensors that were made under this mode, in first versions."""
        dense = (part for x in tensors if x is not None for part in storages.unwrapped(x))
        latest = (self.ref(x).value for x in dense if storages.is_dense(x, self._fake))
        firsts = dict.fromkeys(self._origin.get(value, value) for value in latest)
        return [value for value in firsts if not value.external]

    def alive(self, first: int) -> list[Value]:
        """The storages that exist now and were made by the calls from `first` on."""
        made = (value for call in self.calls[first:] for value in call.outputs if value)
        dead = self._dead_origins(first)
        return [value for value in made if value not in dead]

    def levels(self, first: int, older: Collection[Value] = ()) -> Levels:
        """The calls from `first` on. Overwriting one of the `older` values frees nothing."""
        calls, freed_at = self.calls, self.freed_at
        change: Counter[int] = Counter()
        versions = {}
        for position, call in enumerate(calls[first:], first):
            for before, after in self._writes(call, first, position):
                self._origin[after] = self._origin.get(before, before)
                versions[self._origin[after]] = after
            for value in call.outputs:
                if value is not None and value not in self._origin:
                    change[position] += value.nbytes
                    versions[value] = value
        for origin, last in versions.items():
            if origin not in older and not origin.external:
                change[freed_at.get(last, len(calls))] -= origin.nbytes
        levels, held = [], 0
        for position, call in enumerate(calls[first:], first):
            held += change[position]
            levels.append((call, held))
        return levels

    def _dead_origins(self, first: int) -> set[Value]:
        dead = set(self.freed_at)
        for call in reversed(self.calls[first:]):
            dead.update(before for before, after in call.writes if after in dead)
        return dead

    def _writes(self, call: Call, first: int, position: int) -> Sequence[tuple[Value, Value]]:
        if self._fake and call.func.overloadpacket in _REALLY_IN_PLACE:
            earlier = self.calls[first:position]
            zeros = (c.makes[0] for c in earlier if c.func.overloadpacket in _ZEROS)
            if call.args[0].value in zeros:
                return [(call.args[0].value, call.makes[0])]
        return call.writes

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Tensor) and storages.is_dense(operand, self._fake):
            return self.ref(operand)
        return operand if type(operand) in CONSTANTS else None

    def _output(self, result: Any) -> Value | None:
        dense = isinstance(result, Tensor) and storages.is_dense(result, self._fake)
        return super()._output(result) if dense else None

    def _advance(self, targets: list[Tensor]) -> list[tuple[Value, Value]]:
        followed = (x for x in targets if storages.is_dense(x, self._fake))
        return super()._advance([x for x in followed if self._version(x.untyped_storage())])
