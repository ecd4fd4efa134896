"""Writes calls into a torch.fx graph, whose generated code frees each tensor at its last use."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import sympy
import torch
from torch import fx

from autoremat.compat._torch import schema
from autoremat.errors import Untraceable
from autoremat.ir.calls import Call, Layout, Ref, Value, leaves, map_operands
from autoremat.ir.inplace import overwriting
from autoremat.ir.primitives import for_chunks
from autoremat.ir.step import Fused, Loop

aten = torch.ops.aten

_UNARY = "acos asin asinh atan cos cosh exp log log2 sin sinh sqrt tan tanh".split()  # noqa: SIM905

# By the names of the SymPy functions in which PyTorch writes sizes.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "Max": max, "Min": min,
    "Pow": operator.pow, "PowByNatural": operator.pow, "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv,
    "ToFloat": float, "TruncToInt": math.trunc, "FloorToInt": math.floor, "CeilToInt": math.ceil,
    "Abs": abs, "RoundToInt": round, "RoundDecimal": round,
    **{f"OpaqueUnaryFn_{name}": getattr(math, name) for name in _UNARY},
    "Equality": operator.eq, "Unequality": operator.ne,
    "StrictLessThan": operator.lt, "LessThan": operator.le,
    "StrictGreaterThan": operator.gt, "GreaterThan": operator.ge,
}  # fmt: skip


class Emitter:
    """Builds one graph. It asks `fetch` for each value or symbol that it did not make itself."""

    def __init__(self, fetch: Callable[[Any], fx.Node]) -> None:
        self.graph = fx.Graph()
        self.bodies: dict[str, fx.GraphModule] = {}
        self.tensors: dict[Value, fx.Node] = {}
        """Each in the layout of its value."""
        self._fetch = fetch
        self._views: dict[tuple[fx.Node, Layout], fx.Node] = {}
        self._sizes: dict[sympy.Basic, fx.Node] = {}
        self._labels: dict[str, Any] = {}
        """The `meta` of the nodes that come next."""

    @classmethod
    def taking(cls, inputs: Sequence[Any], names: Sequence[str]) -> Self:
        """For a graph whose arguments are these values and symbols."""
        placeholders: dict[Any, fx.Node] = {}
        emitter = cls(placeholders.__getitem__)
        placeholders.update(zip(inputs, map(emitter.graph.placeholder, names), strict=True))
        return emitter

    def module(self, result: Any, name: str) -> fx.GraphModule:
        self.graph.output(result)
        return fx.GraphModule(self.bodies, self.graph, name)

    def node(self, func: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A call of a function, or of the first argument's method if `func` is a name."""
        kind = "call_method" if isinstance(func, str) else "call_function"
        name = func if isinstance(func, str) else func.__name__.partition(".")[0].strip("_")
        node = self.graph.create_node(kind, func, args, kwargs, name)
        node.meta.update(self._labels)
        return node

    def run(
        self,
        call: Call,
        overwritten: Value | None = None,
        head: Callable[[Any], Sequence[Any]] = lambda func: (func,),
    ) -> None:
        """Emit `call`, which may destroy the value `overwritten` and no other.

        `head` gives the function to call in place of the operator, and its leading arguments.
        """
        self._label(call)
        func, kwargs = call.func, call.kwargs
        if overwritten is not None and not call.writes:
            func, kwargs = overwriting(call, overwritten)
        spared = {old: self.tensor(old) for old, _ in call.writes if not old.external}
        for old, tensor in spared.items():
            if old is not overwritten:
                self.tensors[old] = self.node(aten.clone.default, tensor)

        args, kwargs = map_operands(self.operand, (call.args, kwargs))
        result = self.node(*head(func), *args, **kwargs)

        for old, new in call.writes:
            self.tensors[new] = self.tensor(old)
        self.tensors.update(spared)
        lists = [True] if isinstance(func, Fused) else list(map(_is_list, schema(func).returns))
        if any(lists) and len(lists) > 1:  # a tuple with a list in it
            result = self.node(tuple, self.node(leaves, result))
        several = any(lists) or len(call.outputs) > 1
        for position, value in enumerate(call.outputs):
            if value is not None:
                leaf = self.node(operator.getitem, result, position) if several else result
                self.tensors[value] = leaf

    def run_loop(self, call: Call, body: fx.GraphModule, overwritten: Value | None) -> None:
        self._label(call)
        loop: Loop = call.func
        for old, new in call.writes:
            begun = self.tensor(old)
            self.tensors[new] = (
                begun if old is overwritten else self.node(aten.clone.default, begun)
            )
        for position, value in list(enumerate(call.makes))[len(call.writes) :]:
            tensor = self.tensors[value] = self.empty(value.layout)
            if position in loop.sums:
                self.node(aten.zero_.default, tensor)
        name = f"chunk_{len(self.bodies)}"
        self.bodies[name] = body
        operands = map_operands(self.operand, (*call.args, *map(Ref.whole, call.makes)))
        rows = self.operand(loop.rows)
        self.node(for_chunks, self.graph.get_attr(name), rows, loop.chunks, *operands)

    def empty(self, layout: Layout) -> fx.Node:
        dims = map_operands(self.operand, (layout.shape, layout.strides))
        return self.node(
            aten.empty_strided.default, *dims, dtype=layout.dtype, device=layout.device
        )

    def tensor(self, value: Value) -> fx.Node:
        if value not in self.tensors:
            self.tensors[value] = self._fetch(value)
        return self.tensors[value]

    def operand(self, operand: Any) -> Any:
        if type(operand) is Ref:
            return self._view(self.tensor(operand.value), operand.value, operand.layout)
        return self._size(operand) if isinstance(operand, sympy.Basic) else operand

    def is_tensor(self, operand: Any) -> bool:
        """Whether an emitted operand is not a number, plain or computed from sizes."""
        return isinstance(operand, fx.Node) and "size" not in operand.meta

    def _label(self, call: Call) -> None:
        self._labels = {"module": call.module, "source": call.source}

    def _view(self, tensor: fx.Node, value: Value, layout: Layout) -> fx.Node:
        if layout == value.layout:
            return tensor
        if (tensor, layout) not in self._views:
            self._views[tensor, layout] = self._new_view(tensor, value, layout)
        return self._views[tensor, layout]

    def _new_view(self, tensor: fx.Node, value: Value, layout: Layout) -> fx.Node:
        root = value.layout
        if layout.dtype != root.dtype:
            flat = self.node("as_strided", tensor, (self.operand(root.numel),), (1,))
            tensor = self.node(aten.view.dtype, flat, layout.dtype)
        elif len(root.shape) == 2 and layout == _transposed(root):
            return self.node("t", tensor)
        shape, strides = map_operands(self.operand, (layout.shape, layout.strides))
        if layout.offset == root.offset:
            if root.is_contiguous and layout.is_contiguous and layout.numel == root.numel:
                return self.node("view", tensor, shape)
            return self.node("as_strided", tensor, shape, strides)
        offset = self.operand(layout.offset)
        if value.external:  # it may lie anywhere in its storage
            offset = self.node(operator.add, self.node("storage_offset", tensor), offset)
        return self.node("as_strided", tensor, shape, strides, offset)

    def _size(self, size: sympy.Basic) -> Any:
        if size.is_Number:
            return int(size) if size.is_Integer else float(size)
        if size not in self._sizes:
            self._sizes[size] = self._fetch(size) if size.is_Symbol else self._arithmetic(size)
            self._sizes[size].meta["size"] = size
        return self._sizes[size]

    def _arithmetic(self, size: sympy.Basic) -> fx.Node:
        func = getattr(size, "function", None) or _ARITHMETIC.get(type(size).__name__)
        if func is None:
            raise Untraceable(f"it computes the size {size}")
        first, *rest = map(self._size, size.args)
        if not rest:
            return self.node(func, first)
        return functools.reduce(functools.partial(self.node, func), rest, first)


def _is_list(returned: Any) -> bool:
    return isinstance(returned.type, torch.ListType)


def _transposed(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape[::-1], strides=layout.strides[::-1])
