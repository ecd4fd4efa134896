"""Checks that a pass has returned a valid step, in which each value is made before it is read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy

from autoremat.errors import module_phrase
from autoremat.ir.calls import Call, Ref, Value, free_symbols, leaves
from autoremat.ir.step import Fused, Loop, Step


class MalformedStep(AssertionError):
    """A fault in autoremat, and not in the user's model."""


class Checker:
    """Checks the variants of one step. They share most calls, so it examines each call once."""

    def __init__(self) -> None:
        self._symbols: dict[Call, set[sympy.Symbol]] = {}

    def check(self, step: Step) -> None:
        """Raises `MalformedStep`."""
        _check_values(step)
        bound = {handle for handle in step.inputs if isinstance(handle, sympy.Symbol)}
        for call in step.calls:
            if call not in self._symbols:
                self._symbols[call] = self._first_look(call)
            _require_bound(self._symbols[call], bound, call)
        results = *step.outputs, *step.gradients.values(), *step.assumptions
        _require_bound(_symbols_of(results), bound, None)

    def _first_look(self, call: Call) -> set[sympy.Symbol]:
        """Check the body of a loop or a fused kernel, and return the call's symbols."""
        operands = [*leaves((call.args, tuple(call.kwargs.values()))), *call.makes]
        if isinstance(call.func, Loop):
            if len(call.func.body.inputs) != 2 + len(call.args) + len(call.makes):
                raise MalformedStep(f"{_named(call)} gives its body other inputs than it takes")
            operands.append(call.func.rows)
        if isinstance(call.func, Loop | Fused):
            self.check(call.func.body)
        return _symbols_of(operands)


def _check_values(step: Step) -> None:
    made = {handle for handle in (*step.inputs, *step.constants) if type(handle) is Value}
    overwritten: set[Value] = set()
    forward = True
    for call in step.calls:
        if call.forward and not forward:
            raise MalformedStep(f"{_named(call)} is a forward call after a backward call")
        if not made.issuperset(call.reads):
            raise MalformedStep(f"{_named(call)} reads a value that no earlier call makes")
        if overwritten and not overwritten.isdisjoint(call.reads):
            raise MalformedStep(f"{_named(call)} reads an input as it was before a write")
        if not made.isdisjoint(call.makes):
            raise MalformedStep(f"{_named(call)} makes a value that is already made")
        forward = call.forward
        made.update(call.makes)
        if call.writes:
            overwritten.update(before for before, _ in call.writes if before.external)
    if not made.issuperset(step.results):
        raise MalformedStep("no call makes one of the step's results")


def _symbols_of(operands: Iterable[Any]) -> set[sympy.Symbol]:
    sizes: set[Any] = set()
    for operand in operands:
        if type(operand) is Ref or type(operand) is Value:
            layout = operand.layout
            sizes.update(layout.shape, layout.strides, (layout.offset,))
        elif isinstance(operand, sympy.Basic):
            sizes.add(operand)
    return free_symbols([size for size in sizes if type(size) is not int])


def _require_bound(used: set[sympy.Symbol], bound: set[sympy.Symbol], call: Call | None) -> None:
    if not used <= bound:
        user = _named(call) if call else "a result"
        names = ", ".join(sorted(map(str, used - bound)))
        raise MalformedStep(f"{user} has the size {names}, which no input gives")


def _named(call: Call) -> str:
    return f"{call.name} in {module_phrase(call.module)}"
