"""Assumes that tensors are not empty, which lets the other passes compare symbolic layouts.

PyTorch writes the stride over a dimension of size `n - 1` as `Max(1, n - 1)`. Such a tensor does
not provably fill its storage, so it would be neither chunked nor overwritten.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import sympy

from autoremat.ir.build import fills, new_value
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value, map_operands
from autoremat.ir.step import Step


def assume_nonempty(step: Step, evaluate: Evaluate) -> Step:
    if not any(isinstance(handle, sympy.Symbol) for handle in step.inputs):
        return step
    layouts = {ref.layout for call in step.calls for ref in call.refs}
    layouts.update(value.layout for call in step.calls for value in call.makes)
    strides = {s for layout in layouts for s in layout.strides if isinstance(s, sympy.Basic)}
    sizes = {
        part: part.args[1]
        for stride in strides
        for part in sympy.preorder_traversal(stride)
        if type(part).__name__ == "Max" and part.args[:-1] == (1,) and evaluate(part.args[1]) > 0
    }
    if not sizes:
        return step
    change = _Change(sizes)
    assumed = (sympy.Gt(size, 0, evaluate=False) for size in sizes.values())
    return replace(
        step,
        calls=tuple(map(change.call, step.calls)),
        outputs=tuple(map(change.operand, step.outputs)),
        gradients={index: change.operand(ref) for index, ref in step.gradients.items()},
        saved=frozenset(map(change.value, step.saved)),
        assumptions=(*step.assumptions, *sorted(assumed, key=str)),
    )


class _Change:
    def __init__(self, sizes: dict[sympy.Basic, sympy.Basic]) -> None:
        self._size = functools.cache(lambda x: x if type(x) is int else x.xreplace(sizes))
        self._values: dict[Value, Value] = {}

    def _layout(self, layout: Layout) -> Layout:
        strides = tuple(map(self._size, layout.strides))
        return layout._replace(strides=strides, offset=self._size(layout.offset))

    def value(self, old: Value) -> Value:
        if old.external:
            return old
        if old not in self._values:
            new = Value(self._layout(old.layout), self._size(old.nbytes))
            self._values[old] = new_value(new.layout) if fills(Ref.whole(new)) else new
        return self._values[old]

    def operand(self, operand: Any) -> Any:
        if type(operand) is not Ref or operand.value.external:
            return operand
        return Ref(self.value(operand.value), self._layout(operand.layout))

    def call(self, call: Call) -> Call:
        args, kwargs = map_operands(self.operand, (call.args, call.kwargs))
        outputs = tuple(value and self.value(value) for value in call.outputs)
        writes = tuple((self.value(old), self.value(new)) for old, new in call.writes)
        return replace(call, args=args, kwargs=kwargs, outputs=outputs, writes=writes)
