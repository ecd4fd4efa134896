"""ATen calls in terms of storages, which is how memory sees them.

A `Value` is one version of one storage, and a `Ref` is a strided window on it. View operators
therefore leave no call behind, and an in-place operator reads one value and makes the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import Tensor

Size: TypeAlias = "int | sympy.Expr"
Evaluate = Callable[[Any], int]
"""Gives the number that a `Size` stands for. Where no size is symbolic, `int` will do."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONCRETE = (Tensor, torch.nn.Parameter)


def plain(number: Any) -> Any:
    """A Python number unchanged, or the SymPy expression of a `SymInt` or its kin."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        if type(tensor) in _CONCRETE:
            offset = tensor.storage_offset()
            return _shared_layout(
                tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device
            )
        shape, strides = tuple(map(plain, tensor.shape)), tuple(map(plain, tensor.stride()))
        return cls(shape, strides, plain(tensor.storage_offset()), tensor.dtype, tensor.device)

    @classmethod
    def contiguous(cls, shape: tuple[Size, ...], like: Layout) -> Layout:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(shape, strides, 0, like.dtype, like.device)

    def at(self, evaluate: Evaluate) -> Layout:
        """This layout with numbers for its symbolic sizes."""
        shape, strides = tuple(map(evaluate, self.shape)), tuple(map(evaluate, self.strides))
        return Layout(shape, strides, evaluate(self.offset), self.dtype, self.device)

    def agrees_with(self, strides: tuple[Size, ...]) -> bool:
        """Whether these strides put every element in the same place."""
        dims = zip(self.shape, self.strides, strides, strict=False)
        return self.numel == 0 or all(n == 1 or own == other for n, own, other in dims)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == Layout.contiguous(self.shape, self).strides

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> Size:
        """The bytes from the first element to the last, gaps included."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel != 0 else 0


@lru_cache(maxsize=4096)
def _shared_layout(shape: torch.Size, *others: Any) -> Layout:
    """A tape holds a layout for each operand. Sharing them spares the garbage collector."""
    return Layout(tuple(shape), *others)


@dataclass(eq=False, slots=True)
class Value:
    """One version of one storage."""

    layout: Layout
    """The layout of the tensor in which the storage was first seen."""
    nbytes: Size
    external: bool = False
    """Whether the storage was there before the step: a weight, a buffer or an input."""


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slower to make
class Ref:
    """A tensor operand."""

    value: Value
    layout: Layout

    @classmethod
    def whole(cls, value: Value) -> Ref:
        return cls(value, value.layout)


def map_operands(change: Callable[[Any], Any], operand: Any) -> Any:
    """Apply `change` to each leaf of ATen arguments. Lists become tuples, which can be hashed."""
    if type(operand) in (tuple, list):
        return tuple([map_operands(change, item) for item in operand])
    if type(operand) is dict:
        return {name: map_operands(change, item) for name, item in operand.items()}
    return change(operand)


def leaves(operand: Any) -> Iterator[Any]:
    """The leaves of ATen arguments or results."""
    if type(operand) in (tuple, list):
        for item in operand:
            yield from leaves(item)
    else:
        yield operand


def free_symbols(sizes: Any) -> set[sympy.Symbol]:
    if isinstance(sizes, tuple | list):
        return set().union(*map(free_symbols, sizes))
    return sizes.free_symbols if isinstance(sizes, sympy.Basic) else set()


@dataclass(eq=False)
class Call:
    """One operator call, with a `Ref` for each tensor argument."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Value | None, ...]
    """For each leaf of the result, the storage that the call allocates for it, if any."""
    writes: tuple[tuple[Value, Value], ...] = ()
    """For each storage that is written in place, its versions before and after."""
    forward: bool = True
    module: str = ""
    source: str = ""
    """The user's line, as `file:number`."""

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", None) or self.func.name

    @cached_property
    def refs(self) -> list[Ref]:
        return [x for x in leaves((self.args, tuple(self.kwargs.values()))) if type(x) is Ref]

    @cached_property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(ref.value for ref in self.refs))

    @cached_property
    def makes(self) -> list[Value]:
        """The values that exist because of this call, those written in place first."""
        return [after for _, after in self.writes] + [v for v in self.outputs if v is not None]
