"""A slab of a convolution, or a slab's share of its weight's gradient.

The input's slab gets its halo, with zeros beyond the edges, and the kernel pads nothing along that
dimension. Every trip of a loop then runs the same kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoremat.ir.build import Builder, new_value
from autoremat.ir.calls import Call, Layout, Ref, Size
from autoremat.ir.operators import argument
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.slabs.cuts import BATCH
from autoremat.passes.slabs.windows import (
    Order,
    ceil_div,
    changed,
    clamp,
    dense,
    divides,
    floor_div,
    narrow,
    order_of,
)

aten = torch.ops.aten

_HALVED = 3  # the dimension along which a lone sample becomes two

Span = tuple[Size, Size]
"""The first row, which may lie before the edge, and the count."""


def unfolds(call: Call) -> bool:
    """Whether a slab of one sample would be unfolded, into a copy for each tap of the kernel.

    That is how the CPU runs a 3D convolution of one thin sample. Two samples go to oneDNN, which
    needs a tenth of the memory and the time. See `use_mkldnn` in ATen/native/Convolution.cpp.
    """
    shape, _, _, _, device = argument(call, "weight").layout
    return device.type == "cpu" and len(shape) == 5 and math.prod(shape[2:]) > 1


@dataclass(frozen=True)
class _Taps:
    """A convolution along one dimension."""

    stride: int
    padding: int
    reach: int
    """From the first tap to the last."""
    transposed: bool

    @classmethod
    def of(cls, call: Call, dim: int) -> _Taps:
        if dim == BATCH:
            return cls(1, 0, 0, False)
        names = "stride", "padding", "dilation"
        stride, padding, dilation = (argument(call, name)[dim - 2] for name in names)
        reach = dilation * (argument(call, "weight").layout.shape[dim] - 1)
        return cls(stride, padding, reach, argument(call, "transposed"))

    def source(self, first: Size, count: Size) -> Span:
        """The rows of the input that these rows of the result need."""
        if not self.transposed:
            return first * self.stride - self.padding, (count - 1) * self.stride + self.reach + 1
        rows = ceil_div(count + self.stride - 2 + self.reach, self.stride) + 1
        return floor_div(first + self.padding - self.reach, self.stride), rows

    def made(self, first: Size, count: Size) -> Span:
        """Where the row `first` lies in what the kernel makes of `source`, and how long that is."""
        if not self.transposed:
            return 0, count
        start, rows = self.source(first, count)
        skipped = first + self.padding - self.reach - start * self.stride
        return skipped, (rows - 1) * self.stride + 1 - self.reach


class Convolver:
    """Writes the calls for one convolution. `part(ref, first, count)` gives an operand's rows."""

    def __init__(
        self,
        call: Call,
        dim: int,
        part: Callable[[Ref, Size, Size], Ref],
        whole: Callable[[Ref], Ref],
        build: Builder,
        sizes: Assumptions,
    ) -> None:
        self._call, self._dim, self._part, self._whole = call, dim, part, whole
        self._build, self._sizes, self._taps = build, sizes, _Taps.of(call, dim)

    def slab(self, first: Size, count: Size) -> Ref:
        (x, weight, bias, *_), result = self._call.args, self._call.makes[0].layout
        order = order_of(result, self._sizes.evaluate)
        skipped, made = self._taps.made(first, count)
        shape = changed(result.shape, self._dim, made)
        halves = self._halves(shape)
        inside = not self._taps.padding and not self._taps.transposed
        x = self._input(x, self._taps.source(first, count), inside, halves, order)
        operands = x, self._whole(weight), bias and self._whole(bias), *self._geometry(halves)
        if halves is None:
            y = self._build.call(self._call.func, dense(shape, order, result), *operands)
            return narrow(y, self._dim, skipped, count)

        across, half = halves
        skipped_across, made_across = across.made(0, half)
        pair = dense((2, *changed(shape, _HALVED, made_across)[1:]), order, result)
        y = narrow(self._build.call(self._call.func, pair, *operands), self._dim, skipped, count)
        joined = self._build.empty(dense(changed(shape, self._dim, count), order, result))
        for index, rows in enumerate((half, shape[_HALVED] - half)):
            piece = narrow(narrow(y, BATCH, index, 1), _HALVED, skipped_across, rows)
            target = narrow(joined, _HALVED, index * half, rows)
            joined = Ref.whole(self._build.write(aten.copy_.default, target, piece).value)
        return joined

    def weight_gradient(self, first: Size, count: Size) -> Ref:
        """The share of these rows of the result. Those beyond the last count as zero."""
        (gradient, x, weight, *_), (result,) = self._call.args, self._call.makes
        order = self._gradient_order(x.layout, result.layout)
        halves = self._halves(changed(gradient.layout.shape, self._dim, count))
        same = halves and (_Taps(1, 0, 0, False), halves[1])
        even = divides(count, gradient.layout.shape[self._dim])
        gradient = self._input(gradient, (first, count), even, same, order)
        inside = even and not self._taps.padding
        x = self._input(x, self._taps.source(first, count), inside, halves, order)
        args = gradient, x, self._whole(weight), None, *self._geometry(halves), self._call.args[-1]
        share = new_value(result.layout)
        self._build.calls.append(
            replace(self._call, args=args, outputs=(None, share, None), forward=False)
        )
        return Ref.whole(share)

    def _gradient_order(self, x: Layout, result: Layout) -> Order:
        """The order of operands from which a weight's gradient comes in the layout `result`."""
        rank = len(result.shape)
        channels_last = [0, *range(2, rank), 1]
        wanted = any(order_of(each, self._sizes.evaluate)[-1] == 1 for each in (x, result))
        possible = result.agrees_with(dense(result.shape, channels_last, result).strides)
        return channels_last if wanted and possible else list(range(rank))

    def _halves(self, shape: tuple[Size, ...]) -> tuple[_Taps, Size] | None:
        """For a result that is better made as two samples, the rows of the first across it."""
        if not unfolds(self._call) or not self._sizes.equal(shape[BATCH], 1):
            return None
        across = _Taps.of(self._call, _HALVED)
        period = across.stride if across.transposed else 1
        half = ceil_div(shape[_HALVED], 2 * period) * period
        return (across, half) if self._sizes.less(half, shape[_HALVED]) else None

    def _geometry(self, halves: tuple[_Taps, Size] | None) -> tuple[Any, ...]:
        strides, paddings, dilations, transposed, extras, groups = self._call.args[
            3 if self._call.func is aten.convolution.default else 4 :
        ][:6]
        for dim in {self._dim, _HALVED if halves else BATCH} - {BATCH}:
            paddings = changed(paddings, dim - 2, _Taps.of(self._call, dim).reach * transposed)
            extras = changed(extras, dim - 2, 0)
        return strides, paddings, dilations, transposed, extras, groups

    def _input(
        self, x: Ref, span: Span, inside: bool, halves: tuple[_Taps, Size] | None, order: Order
    ) -> Ref:
        """Rows of an operand, dense in memory, as one batch or as two overlapping halves.

        `inside` says that the span never reaches over an edge.
        """
        (first, count), size = span, x.layout.shape[self._dim]
        present = count if inside or self._sizes.less(count, size + 1) else size
        start = first if inside else clamp(first, size - present)
        slab, spans = self._part(x, start, present), {self._dim: (first - start, count)}
        if halves is None:
            return self._padded(slab, spans, order)
        across, half = halves
        (first, count), (second, _) = across.source(0, half), across.source(half, half)
        padded = self._padded(slab, spans | {_HALVED: (first, second - first + count)}, order)
        shape, strides, *_ = layout = narrow(padded, _HALVED, 0, count).layout
        strides = (second - first) * strides[_HALVED], *strides[1:]
        pair = Ref(padded.value, layout._replace(shape=(2, *shape[1:]), strides=strides))
        return self._copy(pair, order)

    def _copy(self, x: Ref, order: Order) -> Ref:
        empty = self._build.empty(dense(x.layout.shape, order, x.layout))
        return self._build.write(aten.copy_.default, empty, x)

    def _padded(self, x: Ref, spans: dict[int, Span], order: Order) -> Ref:
        """These spans of `x`, with zeros where it has no rows."""
        shape, strides, *_ = layout = x.layout
        long = [dim for dim in order if shape[dim] != 1]
        found = [dim for dim in order_of(layout, self._sizes.evaluate) if dim in long]
        if found != long or any(strides[dim] == 0 for dim in long):
            x = self._copy(x, order)
        every = [spans.get(dim, (0, size)) for dim, size in enumerate(shape)]
        amounts = [
            amount
            for dim in reversed(order)
            for amount in (-every[dim][0], every[dim][0] + every[dim][1] - shape[dim])
        ]
        padded = dense(tuple(count for _, count in every), order, layout)
        if all(amount == 0 for amount in amounts) and x.layout.strides == padded.strides:
            return x
        stored = Layout.contiguous(tuple(padded.shape[dim] for dim in order), layout)
        permuted = x.layout._replace(
            shape=tuple(shape[dim] for dim in order),
            strides=tuple(x.layout.strides[dim] for dim in order),
        )
        made = self._build.call(
            aten.constant_pad_nd.default, stored, Ref(x.value, permuted), tuple(amounts)
        )
        return Ref(made.value, padded)
