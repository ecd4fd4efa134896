"""Measures the autograd nodes that a survey cannot call, such as a custom `Function`'s backward.

Such a node is first planned with a guess, and then watched while it really runs. If it is about to
take more than the plan has left, the pass drops what it holds to make room. Later steps are planned
with what was measured.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import Entry
from autoremat.capture.tape.meter import Levels, Meter, allocation_bytes
from autoremat.capture.tape.roots import Node
from autoremat.compat import _torch
from autoremat.cost.costs import Costs
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Call, Value, map_operands
from autoremat.ir.operators import traits_of

Result = TypeVar("Result")

_MOST_USAGES = 128


@dataclass(frozen=True)
class Allocations:
    """What one node allocated, the gradients that it returned included."""

    levels: Levels = field(default_factory=list)
    unmet_bytes: int = 0
    """What it would have reached, if it was stopped."""
    reached_bytes: int = 0
    """Its peak with the kernels' workspace, which the `levels` leave out."""

    @property
    def peak_bytes(self) -> int:
        return max([self.unmet_bytes, self.reached_bytes, *(level for _, level in self.levels)])


class Kind(NamedTuple):
    """Equal for nodes of one class whose forward made the same calls, at the same sizes."""

    name: str
    calls: int
    sizes: int
    """Both are hashes."""
    nbytes: int
    """Of all that the forward read and made."""

    @classmethod
    def of(cls, name: str, entries: Sequence[Entry], setting: Hashable) -> Kind:
        shapes = (ref.layout.shape for entry in entries for ref in entry.call.refs)
        slots = {slot for entry in entries for slot in entry.reads + entry.makes}
        calls = frozenset(entry.call.func for entry in entries)
        return cls(name, hash(calls), hash((setting, *shapes)), sum(x.nbytes for x in slots))


class Usages:
    """The highest `Allocations` of each kind of node, for the latest kinds."""

    def __init__(self) -> None:
        self._known: dict[Kind, Allocations] = {}

    def get(self, kind: Kind) -> Allocations | None:
        return self._known.get(kind)

    def scaled_bytes(self, kind: Kind) -> int | None:
        """The peak of the most similar node that has run, scaled to this one's size."""
        known = list(self._known.items())
        alike = [(other, usage) for other, usage in known if other[:2] == kind[:2]]
        if not alike:
            return None
        other, usage = min(alike, key=lambda pair: abs(pair[0].nbytes - kind.nbytes))
        return usage.peak_bytes * (kind.nbytes + 1) // (other.nbytes + 1)

    def note(self, kind: Kind, usage: Allocations) -> None:
        earlier = self._known.pop(kind, usage)
        self._known[kind] = max(usage, earlier, key=lambda each: each.peak_bytes)
        if len(self._known) > _MOST_USAGES:
            del self._known[next(iter(self._known))]


class Watch(Meter):
    """On while one node runs.

    Before that exceeds `allowed_bytes`, `make_room(needed_bytes)` gives the new limit, if any.
    """

    def __init__(
        self, costs: Costs, allowed_bytes: int, make_room: Callable[[int], int | None]
    ) -> None:
        super().__init__(fake=False)
        self.allowed_bytes: int | None = allowed_bytes
        self._costs, self._make_room = costs, make_room
        self.reached_bytes = 0
        self._live_bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A backward that is compiled stays so."""
        return True

    def admit(self, tensor: torch.Tensor, external: bool) -> Value:
        value = super().admit(tensor, external)
        self._live_bytes += 0 if external else value.nbytes
        return value

    def _died(self, value: Value) -> None:
        super()._died(value)
        self._live_bytes -= 0 if value.external else value.nbytes

    def _result(self, func: _torch.OpOverload, args: Any, kwargs: Any) -> Any:
        self._bury()
        self._require(self._allocation_bytes(func, args, kwargs))
        return func(*args, **kwargs)

    def _require(self, more_bytes: int) -> None:
        self._bury()
        needed_bytes = self._live_bytes + more_bytes
        self.reached_bytes = max(self.reached_bytes, needed_bytes)
        if self.allowed_bytes is not None and needed_bytes > self.allowed_bytes:
            self.allowed_bytes = self._make_room(needed_bytes)

    def _allocation_bytes(self, func: _torch.OpOverload, args: Any, kwargs: Any) -> int:
        result_bytes = storages.result_bytes(func, args, kwargs) or 0
        if traits_of(func).extension or traits_of(func).effects:
            return result_bytes
        operands, options = map_operands(self._operand, (args, kwargs))
        call = Call(func, operands, options, ())
        if not call.refs or Kernel.of(call).is_simple:
            return result_bytes
        limit_bytes = math.inf if self.allowed_bytes is None else self.allowed_bytes
        free_bytes = limit_bytes - self._live_bytes - result_bytes
        return allocation_bytes(call, self._costs, free_bytes) or result_bytes


def watch(
    node: Node, begin: Callable[[], Watch | None], end: Callable[[Allocations], None]
) -> None:
    """Surround each run of a node with the `Watch` that `begin` returns, if it returns one.

    The engine restores the thread's modes after each node, also when that raises.
    """
    running: list[weakref.ref[Watch]] = []

    def before(_: Any) -> None:
        if not torch.compiler.is_compiling() and (mode := begin()) is not None:
            running[:] = [weakref.ref(mode)]
            mode.__enter__()

    def after(*_: Any) -> None:
        if not torch.compiler.is_compiling() and running and (mode := running.pop()()):
            mode.__exit__()
            end(Allocations(mode.levels(0), reached_bytes=mode.reached_bytes))

    node.register_prehook(before)
    node.register_hook(after)


def unwatched(action: Callable[..., Result], *args: Any) -> Result:
    """`action(*args)` with any `Watch` off, for work that the plan accounts for by itself."""
    if not _torch.dispatch_mode_count():
        return action(*args)
    with _torch.only_modes([mode for mode in _torch.dispatch_modes() if type(mode) is not Watch]):
        return action(*args)
