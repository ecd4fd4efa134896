"""Turns calls of a tape into a `GraphModule` that runs them again.

A tape's sizes may be new at every step, and generating code takes far longer than running it. So a
module has only the *form* of its calls: the operators, and which result feeds which. Numbers and
layouts are its arguments. One module then serves every size, and every layer of a stack.

It is called as `module(kept, *arguments)`, and knows the tape's slots by numbers of its own:

    kept[n], kept.pop(n)    a value from outside, which `pop` takes for good
    kept[n] = tensor        a value that is needed after the module
    kept.view(x, layout)    another window on the storage of `x`
    kept.copy(x)            a copy to write to, and `kept.own(n, x)` if one may not be needed
    kept.like(layout)       a tensor without data
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.codegen.bindings import use_bindings
from autoremat.compat._torch import schema
from autoremat.ir.calls import Call, Layout, Ref
from autoremat.ir.draws import random_operator
from autoremat.ir.emit import Emitter

_MOST_FORMS = 2048
_LITERALS = {type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


class Order(NamedTuple):
    """Run one entry of the tape again. Slots are named by index."""

    entry: int
    keeps: tuple[int, ...]
    """The results that are used later."""
    drops: tuple[int, ...]
    """The operands that are not."""
    fetches: tuple[int, ...] = ()
    """The slots that start their way back from the host first."""
    sends: tuple[int, ...] = ()
    """The results that are copied to the host."""


class Replay(NamedTuple):
    """The module for some orders, with what one pass has to give it."""

    module: fx.GraphModule
    slots: list[TapeSlot]
    """By the module's numbers."""
    arguments: list[Any]
    unread: set[int]
    """The slots that the orders drop and the module does not touch, by index."""

    @classmethod
    def of(cls, orders: Sequence[Order], entries: Sequence[Entry]) -> Replay:
        reader, held, dropped = _Reader(), set[int](), set[int]()
        calls = []
        for index, keeps, drops, _, sends in orders:
            keeps += sends
            calls.append(reader.call(entries[index], keeps, drops))
            held.update(keeps)
            held.difference_update(drops)
            dropped.update(drops)
        indices = [slot.index for slot in reader.numbers]
        fates = tuple([(index in dropped, index in held) for index in indices])
        module = _generated(tuple(calls), fates)
        return cls(module, list(reader.numbers), reader.arguments, dropped.difference(indices))


class _Reader:
    """Splits calls into their forms and their arguments. It runs for every recomputed call."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.arguments: list[Any] = []

    def call(self, entry: Entry, keeps: Sequence[int], drops: Sequence[int]) -> tuple[Any, ...]:
        call: Any = entry.again
        numbers, writes = self.numbers, call.writes
        if drawn := entry.draw:
            self.arguments.append({0: drawn})
        args, named = self._forms(call.args, writes), call.kwargs
        kwargs = (tuple(named), self._forms(named.values(), writes)) if named else ()
        outputs = self._kept(call.outputs, keeps)
        if writes:
            olds = [(numbers[old], old.index in drops) for old, _ in writes]
            writes = tuple(zip(olds, self._kept([new for _, new in writes], keeps), strict=True))
        return call.func, drawn and drawn.source.device, args, kwargs, outputs, writes

    def _kept(self, slots: Iterable[Any], keeps: Sequence[int]) -> tuple[int | None, ...]:
        numbers = self.numbers
        return tuple(
            [numbers.setdefault(x, len(numbers)) if x and x.index in keeps else None for x in slots]
        )

    def _forms(self, operands: Iterable[Any], writes: Sequence[Any]) -> tuple[Any, ...]:
        """A call that writes gets views, since it may resize the tensors that it is given."""
        numbers, arguments, forms = self.numbers, self.arguments, list[Any]()
        for operand in operands:
            if (kind := type(operand)) is Ref:
                number = numbers.setdefault(operand.value, len(numbers))
                if operand.layout == operand.value.layout and not writes:
                    forms.append(number)
                else:
                    forms.append(("view", number))
                    arguments.append(operand.layout)
            elif kind in _LITERALS:
                forms.append(("literal", operand))
            elif kind is tuple and Ref in map(type, operand):
                forms.append(("list", self._forms(operand, writes)))
            else:
                forms.append("like" if kind is Layout else "given")
                arguments.append(operand)
        return tuple(forms)


@functools.lru_cache(maxsize=_MOST_FORMS)
def _generated(calls: tuple[Any, ...], fates: tuple[tuple[bool, bool], ...]) -> fx.GraphModule:
    """`fates` says of each value whether an order drops it, and whether it is held in the end."""
    emitter = _ReplayEmitter([is_dropped for is_dropped, _ in fates])
    for position, call in enumerate(calls):
        emitter.replay(position, *call)
    emitter.hand_over(number for number, (_, is_held) in enumerate(fates) if is_held)
    use_bindings(emitter.graph)
    return emitter.module(None, "recompute")


class _ReplayEmitter(Emitter):
    """Its values are a form's numbers."""

    tensors: dict[Any, fx.Node]

    def __init__(self, is_dropped: Sequence[bool]) -> None:
        super().__init__(lambda n: self._take("pop" if is_dropped[n] else operator.getitem, n))
        self._kept = self._last_argument = self.graph.placeholder("kept")
        self._taken: set[fx.Node] = set()

    def replay(
        self,
        position: int,
        func: Any,
        draws_on: torch.device | None,
        args: Any,
        kwargs: Any,
        outputs: Any,
        writes: Any,
    ) -> None:
        self._labels = {"position": position}
        head = (
            (random_operator(func, draws_on), self._argument("draws"), 0) if draws_on else (func,)
        )
        targets = {old: self._target(old, is_dropped) for (old, is_dropped), _ in writes}
        names = (declared.name for declared in schema(func).arguments)
        args = [self._operand(x, name, targets) for x, name in zip(args, names, strict=False)]
        kwargs = {name: self._operand(x, name, targets) for name, x in zip(*kwargs, strict=True)}
        self.run(Call(func, tuple(args), kwargs, outputs), head=lambda _: head)
        self.tensors |= {new: targets[old] for (old, _), new in writes if new is not None}

    def hand_over(self, numbers: Iterable[Any]) -> None:
        for number in filter(self.tensors.__contains__, numbers):
            self.node(operator.setitem, self._kept, number, self.tensors[number])

    def _label(self, call: Call) -> None:
        """A form belongs to no one module. Its nodes have the position of their call."""

    def _take(self, how: Any, number: int) -> fx.Node:
        self._taken.add(node := self.node(how, self._kept, number))
        return node

    def _target(self, number: Any, is_dropped: bool) -> fx.Node:
        """What a call writes to. It is a copy if the old version is still wanted."""
        tensor = self.tensor(number)
        if not is_dropped:
            return self.node("copy", self._kept, tensor)
        del self.tensors[number]
        return self.node("own", self._kept, number, tensor) if tensor in self._taken else tensor

    def _operand(self, form: Any, name: str, targets: dict[int, fx.Node]) -> Any:
        match form:
            case int():
                return self.tensor(form)  # type: ignore[arg-type]
            case "given":
                return self._argument(name)
            case "like":
                return self.node("like", self._kept, self._argument("layout"))
            case "view", number:
                tensor = targets.get(number) or self.tensor(number)
                return self.node("view", self._kept, tensor, self._argument("layout"))
            case "list", forms:
                return [self._operand(each, name, targets) for each in forms]
            case _, literal:
                return literal

    def _argument(self, name: str) -> fx.Node:
        with self.graph.inserting_after(self._last_argument):
            node = self._last_argument = self.graph.placeholder(f"{name}_0")
        node.target = node.name  # which fx has made distinct
        return node
