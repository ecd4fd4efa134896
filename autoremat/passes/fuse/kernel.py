"""A group of calls as one function, which Inductor compiles once for all groups like it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from autoremat.ir.calls import Call, Layout, Ref, Value, free_symbols, map_operands
from autoremat.ir.step import Fused, Step, evaluator
from autoremat.passes.fuse.operators import is_elementwise
from autoremat.passes.fuse.views import ViewingEmitter
from autoremat.support.cache import digest

aten = torch.ops.aten

_kernels: dict[str, Fused] = {}
_compiling = threading.Lock()


def fused_call(
    calls: Sequence[Call],
    exported: Sequence[Value],
    fixed: Mapping[sympy.Symbol, int],
    kind: Callable[[str, str, Step], Fused] | None = None,
) -> Call:
    """One call that makes the `exported` values. It takes its sizes first, then its tensors.

    Inductor compiles it, unless another `kind` of kernel is given.
    """
    body, operands = _body(calls, exported, fixed)
    key = _key(body)
    if key not in _kernels:
        names = dict.fromkeys(call.func.__name__.partition(".")[0].strip("_") for call in calls)
        _kernels[key] = (kind or _Inductor)("_".join(["fused", *list(names)[:4]]), key, body)
    symbols = [handle for handle in body.inputs if isinstance(handle, sympy.Symbol)]
    last = calls[-1]
    labels = last.forward, last.module, last.source
    return Call(_kernels[key], (*symbols, *operands), {}, tuple(exported), (), *labels)


def _body(
    calls: Sequence[Call], exported: Sequence[Value], fixed: Mapping[sympy.Symbol, int]
) -> tuple[Step, list[Ref]]:
    """The calls on values of their own. Views of outer values are taken outside, as operands."""
    evaluate = evaluator(fixed)
    operands: dict[Ref, Value] = {}
    inner: dict[Value, Value] = {}

    def size(x: Any) -> Any:
        return evaluate(x) if fixed and isinstance(x, sympy.Basic) else x

    def operand(ref: Ref) -> Value:
        return operands.setdefault(ref, Value(ref.layout._replace(offset=0).at(size), 0))

    def change(x: Any) -> Any:
        if type(x) is not Ref:
            return size(x)
        return Ref(inner[x.value], x.layout.at(size)) if x.value in inner else Ref.whole(operand(x))

    body = []
    for call in calls:
        inner |= {old: operand(Ref.whole(old)) for old, _ in call.writes if old not in inner}
        args, kwargs = map_operands(change, (call.args, call.kwargs))
        inner |= {value: Value(value.layout.at(size), 0) for value in call.makes}
        outputs = tuple(value and inner[value] for value in call.outputs)
        writes = tuple((inner[old], inner[new]) for old, new in call.writes)
        body.append(replace(call, args=args, kwargs=kwargs, outputs=outputs, writes=writes))
    sizes = [
        getattr(x, "layout", x) for call in body for x in (*call.refs, *call.args, *call.makes)
    ]
    symbols = sorted(free_symbols([*sizes, *(v.layout for v in operands.values())]), key=str)
    names = (*map(str, symbols), *(f"in_{n}" for n in range(len(operands))))
    results = tuple(Ref.whole(inner[value]) for value in exported)
    return Step((*symbols, *operands.values()), names, tuple(body), results), list(operands)


def _key(body: Step) -> str:
    values = [x for x in body.inputs if type(x) is Value] + [v for c in body.calls for v in c.makes]
    numbers = {value: number for number, value in enumerate(values)}
    calls = [(call.func, call.args, call.kwargs) for call in body.calls]
    canonical = map_operands(
        lambda x: (numbers[x.value], x.layout) if type(x) is Ref else x, (calls, body.outputs)
    )
    return digest(canonical, [value.layout for value in values])


class _Inductor(Fused):
    def __init__(self, name: str, key: str, body: Step) -> None:
        super().__init__(name, key, body)
        self._size_count = sum(isinstance(handle, sympy.Symbol) for handle in body.inputs)
        self._versions: list[tuple[Callable[[Sequence[int]], bool], Callable[..., Any]]] = []

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        if self._size_count or not self._versions:
            return self._version(args)([*args])
        return self._versions[0][1]([*args])

    def compile(self, args: Sequence[Any]) -> None:
        self._version(args)

    def _version(self, args: Sequence[Any]) -> Callable[[list[Any]], Sequence[Tensor]]:
        """Inductor's function for these sizes."""
        sizes = args[: self._size_count]
        for applies, function in self._versions:
            if applies(sizes):
                return function
        from autoremat.compat import _inductor  # slow to load

        writes = any(call.writes for call in self.body.calls)
        with _compiling:
            version = _inductor.compile_for(self._module(), self._examples(), sizes, writes)
            self._versions.append(version)
        return self._versions[-1][1]

    def likely_workspace_bytes(self, args: Sequence[Any]) -> int:
        """Inductor may store an inner value that is read both before and after a reduction."""
        body = self.body
        if all(map(is_elementwise, body.calls)):
            return 0
        evaluate = evaluator(dict(zip(body.inputs[: self._size_count], args, strict=False)))
        inner = {value for call in body.calls for value in call.makes}.difference(body.results)
        return max((value.layout.at(evaluate).span_bytes for value in inner), default=0)

    def _module(self) -> fx.GraphModule:
        body = self.body
        emitter = ViewingEmitter.taking(body.inputs, body.input_names)
        for call in body.calls:
            emitter.run(call)
        results = [  # the copy costs nothing, and makes Inductor choose the planned strides
            emitter.node(aten.copy.default, emitter.empty(ref.layout), emitter.operand(ref))
            for ref in body.outputs
        ]
        return emitter.module(results, self.__name__)

    def _examples(self) -> fx.GraphModule:
        """A module from the sizes to all arguments."""
        symbols = self.body.inputs[: self._size_count]
        emitter = ViewingEmitter.taking(symbols, self.body.input_names[: self._size_count])
        layouts: list[Layout] = [x.layout for x in self.body.inputs if type(x) is Value]
        return emitter.module(
            [*map(emitter.operand, symbols), *map(emitter.empty, layouts)], "examples"
        )
