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

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.ir.calls import Call, Layout, Ref
from autoremat.ir.draws import random_operator
from autoremat.ir.emit import Emitter
from autoremat.ir.operators import by_name

_MOST_FORMS = 2048
_LITERALS = {type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format}

_modules: dict[Hashable, fx.GraphModule] = {}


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
        """This runs for every recomputed call of every pass, so it is written for speed."""
        form: list[Any] = []
        numbers: dict[Any, int] = {}
        arguments: list[Any] = []
        held, dropped = set[int](), set[int]()
        for index, keeps, drops, _, sends in orders:
            entry, keeps = entries[index], keeps + sends
            call: Any = entry.again
            form += call.func, len(call.args), *call.kwargs, entry.draw and entry.draw.source.device
            if entry.draw:
                arguments.append({0: entry.draw})
            _split(call.args, call, form, numbers, arguments)
            if call.kwargs:
                _split(call.kwargs.values(), call, form, numbers, arguments)
            for old, new in call.writes:
                form += "write", numbers[old], old.index in drops
                form.append(numbers.setdefault(new, len(numbers)) if new.index in keeps else "-")
            for slot in call.outputs:
                is_kept = slot is not None and slot.index in keeps
                form.append(numbers.setdefault(slot, len(numbers)) if is_kept else "-")
            held.update(keeps)
            held.difference_update(drops)
            dropped.update(drops)
        indices = [slot.index for slot in numbers]
        key = *form, "end", *map(dropped.__contains__, indices), *map(held.__contains__, indices)
        if (module := _modules.get(key)) is None:
            emitter = _ReplayEmitter(numbers, dropped)
            module = _remembered(key, emitter.replaying(orders, entries, held))
        return cls(module, list(numbers), arguments, dropped.difference(indices))


def _split(
    operands: Iterable[Any],
    call: Call,
    form: list[Any],
    numbers: dict[Any, int],
    arguments: list[Any],
) -> None:
    """Adds each operand to the form, or else to the arguments. The emitter does likewise."""
    for operand in operands:
        if (kind := type(operand)) is Ref:
            form.append(numbers.setdefault(operand.value, len(numbers)))
            if call.writes or operand.layout != operand.value.layout:
                form.append("view")
                arguments.append(operand.layout)
        elif kind in _LITERALS:
            form += kind, operand
        elif kind is tuple and Ref in map(type, operand):
            form += list, len(operand)
            _split(operand, call, form, numbers, arguments)
        else:
            form.append("like" if kind is Layout else "given")
            arguments.append(operand)


def _remembered(key: Hashable, module: fx.GraphModule) -> fx.GraphModule:
    if len(_modules) >= _MOST_FORMS:
        _modules.clear()
    return _modules.setdefault(key, module)


class _ReplayEmitter(Emitter):
    """Writes the module for one form, from the first calls that have it."""

    def __init__(self, numbers: Mapping[Any, int], dropped: Set[int]) -> None:
        super().__init__(self._take)
        self._numbers, self._dropped = numbers, dropped
        self._kept = self._last_argument = self.graph.placeholder("kept")
        self._taken: set[fx.Node] = set()

    def replaying(
        self, orders: Sequence[Order], entries: Sequence[Entry], held: Set[int]
    ) -> fx.GraphModule:
        for position, order in enumerate(orders):
            self._labels = {"position": position}
            self._replay(entries[order.entry], order)
        for slot, number in self._numbers.items():
            if slot.index in held and slot in self.tensors:
                self.node(operator.setitem, self._kept, number, self.tensors[slot])
        return self.module(None, "recompute")

    def _replay(self, entry: Entry, order: Order) -> None:
        call: Any = entry.again
        head: tuple[Any, ...] = (call.func,)
        if entry.draw:
            head = random_operator(call.func, entry.draw.source.device), self._argument("draws"), 0
        targets = {old: self._target(old, old.index in order.drops) for old, _ in call.writes}
        named = by_name(call.func, call.args, call.kwargs).items()
        operands = [self._operand(operand, name, targets) for name, operand in named]
        args, others = tuple(operands[: len(call.args)]), operands[len(call.args) :]
        keeps = order.keeps + order.sends
        outputs = tuple(x if x and x.index in keeps else None for x in call.outputs)
        kwargs = dict(zip(call.kwargs, others, strict=True))
        self.run(Call(call.func, args, kwargs, outputs), head=lambda _: head)
        self.tensors |= {new: targets[old] for old, new in call.writes if new.index in keeps}

    def _label(self, call: Call) -> None:
        """A form belongs to no one module. Its nodes have the position of their call."""

    def _take(self, slot: TapeSlot) -> fx.Node:
        how = "pop" if slot.index in self._dropped else operator.getitem
        self._taken.add(node := self.node(how, self._kept, self._numbers[slot]))
        return node

    def _target(self, slot: TapeSlot, is_dropped: bool) -> fx.Node:
        """What a call writes to. It is a copy if the old version is still wanted."""
        tensor = self.tensor(slot)
        if not is_dropped:
            return self.node("copy", self._kept, tensor)
        del self.tensors[slot]
        if tensor in self._taken:
            return self.node("own", self._kept, self._numbers[slot], tensor)
        return tensor

    def _operand(self, operand: Any, name: str, targets: Mapping[Any, fx.Node]) -> Any:
        """A call that writes gets views, since it may resize the tensors that it is given."""
        if (kind := type(operand)) is Ref:
            tensor = targets.get(operand.value) or self.tensor(operand.value)
            if targets or operand.layout != operand.value.layout:
                return self.node("view", self._kept, tensor, self._argument("layout"))
            return tensor
        if kind in _LITERALS:
            return operand
        if kind is tuple and Ref in map(type, operand):
            return [self._operand(each, name, targets) for each in operand]
        if kind is Layout:
            return self.node("like", self._kept, self._argument("layout"))
        return self._argument(name)

    def _argument(self, name: str) -> fx.Node:
        with self.graph.inserting_after(self._last_argument):
            node = self._last_argument = self.graph.placeholder(f"{name}_0")
        node.target = node.name  # which fx has made distinct
        return node
