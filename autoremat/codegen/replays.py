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
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.codegen.bindings import use_bindings
from autoremat.ir.calls import Call, Layout, Ref, map_operands
from autoremat.ir.draws import random_operator
from autoremat.ir.emit import Emitter
from autoremat.ir.operators import by_name, traits_of

_LITERALS = {type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format}

_Form = tuple[Any, ...]
"""One flat tuple, since a nested one takes twice as long to make and to look up. For each call:

    the operator, the number of positional operands, the number of keywords, and those keywords
    each operand
    None, or the device of its random draw and the argument `k` that has the draw
    the number of writes, and for each the old slot, whether that is dropped, and the new slot
    the number of results, and the slot of each

A result that is not used has None for its slot. An operand is one of these:

    n                   the tensor of slot `n`, in the layout in which it was made
    "view", n, k        the same storage, in the layout that is argument `k`
    "like", k           a tensor of which only the layout counts
    "given", k          a number, or anything else that may change with the sizes
    "literal", value    what is written into the code
    "list", length      so many operands follow
"""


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
        layouts: dict[int, int] = {}
        arguments: list[Any] = []
        held, dropped = set[int](), set[int]()
        for index, keeps, drops, _, sends in orders:
            entry, keeps = entries[index], keeps + sends
            call: Any = entry.again
            form += call.func, len(call.args), len(call.kwargs), *call.kwargs
            operands = (*call.args, *call.kwargs.values()) if call.kwargs else call.args
            _split(operands, form, numbers, layouts, arguments)
            if entry.draw:
                form += entry.draw.source.device, len(arguments), len(call.writes)
                arguments.append({0: entry.draw})
            else:
                form += None, len(call.writes)
            for old, new in call.writes:
                number = numbers.setdefault(new, len(numbers)) if new.index in keeps else None
                form += numbers[old], old.index in drops, number
            form.append(len(call.outputs))
            for slot in call.outputs:
                is_kept = slot is not None and slot.index in keeps
                form.append(numbers.setdefault(slot, len(numbers)) if is_kept else None)
            held.update(keeps)
            held.difference_update(drops)
            dropped.update(drops)
        indices = [slot.index for slot in numbers]
        fates = tuple(map(dropped.__contains__, indices)), tuple(map(held.__contains__, indices))
        module = _module(tuple(form), *fates)
        return cls(module, list(numbers), arguments, dropped.difference(indices))


def _split(
    operands: Iterable[Any],
    form: list[Any],
    numbers: dict[Any, int],
    layouts: dict[int, int],
    arguments: list[Any],
) -> None:
    """Adds the operands to the form, and what may vary of them to the arguments."""
    for operand in operands:
        if (kind := type(operand)) is Ref:
            number = numbers.setdefault(operand.value, len(numbers))
            if (layout := operand.layout) == operand.value.layout:
                form.append(number)
                continue
            if (at := layouts.setdefault(id(layout), len(arguments))) == len(arguments):
                arguments.append(layout)
            form += "view", number, at
        elif kind in _LITERALS:
            form += "literal", operand
        elif kind is tuple and Ref in map(type, operand):
            form += "list", len(operand)
            _split(operand, form, numbers, layouts, arguments)
        else:
            form += "like" if kind is Layout else "given", len(arguments)
            arguments.append(operand)


@functools.lru_cache(maxsize=2048)
def _module(form: _Form, dropped: tuple[bool, ...], held: tuple[bool, ...]) -> fx.GraphModule:
    """`dropped` tells of each slot whether a call is its last reader, and `held` if it stays."""
    return _ReplayEmitter(form, dropped).replaying(held)


class _Window(NamedTuple):
    """A tensor operand, before it is known whether its call writes to a copy of the slot."""

    slot: Any
    layout: fx.Node | None


class _ReplayEmitter(Emitter):
    """Writes the module for one form. Its values are the numbers of the slots."""

    tensors: dict[Any, fx.Node]

    def __init__(self, form: _Form, dropped: Sequence[bool]) -> None:
        super().__init__(self._take)
        self._form, self._dropped = iter(form), dropped
        self._kept = self.graph.placeholder("kept")
        self._arguments: list[fx.Node] = []
        self._taken: set[fx.Node] = set()
        self._windows: dict[tuple[fx.Node, fx.Node], fx.Node] = {}

    def replaying(self, held: Sequence[bool]) -> fx.GraphModule:
        for position, func in enumerate(self._form):  # `_replay` reads on, to the next operator
            self._labels = {"position": position}
            self._replay(func)
        for number, tensor in self.tensors.items():
            if held[number]:
                self.node(operator.setitem, self._kept, number, tensor)
        use_bindings(self)
        return self.module(None, "recompute")

    def is_tensor(self, operand: Any) -> bool:
        return isinstance(operand, fx.Node) and operand.op != "placeholder"

    def _next(self, count: int) -> tuple[Any, ...]:
        return tuple(itertools.islice(self._form, count))

    def _replay(self, func: Any) -> None:
        """A call that may resize what it writes to gets tensors of its own on those storages."""
        count, keywords = next(self._form), self._next(next(self._form))
        names = by_name(func, range(count), dict.fromkeys(keywords))
        operands = [self._read_operand(name) for name in names]
        head: tuple[Any, ...] = (func,)
        if (device := next(self._form)) is not None:
            head = random_operator(func, device), self._read_argument("draws"), 0
        writes = [self._next(3) for _ in range(next(self._form))]
        targets = {old: self._target(old, is_dropped) for old, is_dropped, _ in writes}
        traits = traits_of(func)
        is_apart = bool(writes) and not (traits.pointwise and traits.writes_first)

        def emitted(operand: Any) -> Any:
            if type(operand) is not _Window:
                return operand
            tensor = self._window(targets.get(operand.slot) or self.tensor(operand.slot), operand)
            return self.node(torch.ops.aten.alias.default, tensor) if is_apart else tensor

        given, results = map_operands(emitted, operands), self._next(next(self._form))
        kwargs = dict(zip(keywords, given[count:], strict=True))
        self.run(Call(func, given[:count], kwargs, results), head=lambda _: head)
        self.tensors |= {new: targets[old] for old, _, new in writes if new is not None}

    def _label(self, call: Call) -> None:
        """A form belongs to no one module. Its nodes have the position of their call."""

    def _take(self, number: int) -> fx.Node:
        how = "pop" if self._dropped[number] else operator.getitem
        self._taken.add(node := self.node(how, self._kept, number))
        return node

    def _target(self, number: Any, is_dropped: bool) -> fx.Node:
        """What a call writes to. It is a copy if the old version is still wanted."""
        tensor = self.tensor(number)
        if not is_dropped:
            return self.node("copy", self._kept, tensor)
        del self.tensors[number]
        return self.node("own", self._kept, number, tensor) if tensor in self._taken else tensor

    def _window(self, tensor: fx.Node, window: _Window) -> fx.Node:
        if window.layout is None:
            return tensor
        if (key := (tensor, window.layout)) not in self._windows:
            self._windows[key] = self.node("view", self._kept, *key)
        return self._windows[key]

    def _read_operand(self, name: str) -> Any:
        match next(self._form):
            case "literal":
                return next(self._form)
            case "given":
                return self._read_argument(name)
            case "like":
                return self.node("like", self._kept, self._read_argument("layout"))
            case "list":
                return [self._read_operand(name) for _ in range(next(self._form))]
            case "view":
                return _Window(next(self._form), self._read_argument("layout"))
            case number:
                return _Window(number, None)

    def _read_argument(self, name: str) -> fx.Node:
        if (at := next(self._form)) == len(self._arguments):
            with self.graph.inserting_after([self._kept, *self._arguments][-1]):
                self._arguments.append(node := self.graph.placeholder(f"{name}_0"))
            node.target = node.name  # which fx has made distinct
        return self._arguments[at]
