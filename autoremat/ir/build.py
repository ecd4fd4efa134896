"""Helps a pass to add calls to a step. The pass gives the layout of each result."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from autoremat.ir.calls import Call, Layout, Ref, Value

aten = torch.ops.aten


def new_value(layout: Layout) -> Value:
    """A storage that `layout` fills without gaps."""
    return Value(layout, layout.numel * layout.dtype.itemsize)


def fills(ref: Ref) -> bool:
    """Whether a tensor is all of its storage, at every size."""
    spare = ref.value.nbytes - ref.layout.numel * ref.layout.dtype.itemsize
    return spare == 0 or (not isinstance(spare, int) and sympy.expand(spare) == 0)


class Builder:
    """Appends to `calls`. New calls get the direction, module and line of the call `beside`."""

    def __init__(self, calls: list[Call], beside: Call) -> None:
        self.calls = calls
        self.labels = beside.forward, beside.module, beside.source

    def call(self, func: Any, result: Layout | Value, *args: Any, **kwargs: Any) -> Ref:
        value = result if isinstance(result, Value) else new_value(result)
        self.calls.append(Call(func, args, kwargs, (value,), (), *self.labels))
        return Ref.whole(value)

    def write(
        self, func: Any, target: Ref, *args: Any, after: Value | None = None, **kwargs: Any
    ) -> Ref:
        """An in-place call on `target`. `after` is the version of its storage that it makes."""
        before = target.value
        after = after or Value(before.layout, before.nbytes, before.external)
        writes = ((before, after),)
        self.calls.append(Call(func, (target, *args), kwargs, (None,), writes, *self.labels))
        return Ref(after, target.layout)

    def empty(self, result: Layout | Value) -> Ref:
        shape, strides, _, dtype, device = result.layout if isinstance(result, Value) else result
        return self.call(
            aten.empty_strided.default, result, shape, strides, dtype=dtype, device=device
        )

    def full(self, layout: Layout, fill: Any, after: Value | None = None) -> Ref:
        return self.write(aten.fill_.Scalar, self.empty(layout), fill, after=after)

    def copy(self, ref: Ref) -> Ref:
        """A contiguous copy."""
        dense = Layout.contiguous(ref.layout.shape, ref.layout)
        return self.write(aten.copy_.default, self.empty(dense), ref)

    def cast(self, ref: Ref, dtype: torch.dtype, result: Value | None = None) -> Ref:
        """`ref`, which must be dense, in another type."""
        layout = ref.layout._replace(dtype=dtype, offset=0)
        return self.call(aten._to_copy.default, result or layout, ref, dtype=dtype)
