"""Writes the body of a loop over slabs, by asking each call for the rows that its reader needs.

All trips make slabs of one size, so that measuring the first trip measures them all. If the rows do
not divide evenly, the last slab overlaps the one before, and only its new rows are used.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from autoremat.ir.build import Builder, new_value
from autoremat.ir.calls import Call, Layout, Ref, Size, Value, free_symbols, leaves, map_operands
from autoremat.ir.dimensions import follows_strides
from autoremat.ir.stencils import MAX_POOL_OF, Stencil, with_sizes
from autoremat.ir.step import ROWS, START, Loop, Step, loop_body
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.slabs.convolve import Convolver, Span
from autoremat.passes.slabs.cuts import Extent
from autoremat.passes.slabs.placement import Placement, Sweep
from autoremat.passes.slabs.windows import (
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


def loop_over_slabs(
    sweep: Sweep, slabs: int, placement: Placement, sizes: Assumptions
) -> list[Call]:
    """A loop that makes the results of the sweep's sinks, and the casts of its sums."""
    last = sweep.sinks[-1]
    rows = placement.cuts.of[last].rows
    trip, count = _Trip(placement, sizes), ceil_div(rows, slabs)
    outputs: list[Value] = []
    sums: list[Value] = []
    casts: list[Call] = []
    for sink in sweep.sinks:
        for value in placement.exported(sink):
            if value in placement.cuts.of[sink].results:
                trip.write(value, rows, count)
                outputs.append(value)
            else:
                sums.append(_total(value, Builder(casts, sink)))
                trip.add(value, sums[-1], rows, count)
                outputs.append(sums[-1])
    # Only the last output may replace an operand, since nothing in a trip comes after it.
    spent = outputs[-1] not in sums and trip.spent(outputs[-1], sweep, rows, count)
    writes = ((spent, outputs.pop()),) if spent else ()
    filled = [*(new for _, new in writes), *outputs]
    body, args = trip.body(filled)
    loop = Loop(body, rows, slabs, frozenset(map(filled.index, sums)))
    call = replace(last, func=loop, args=args, kwargs={}, outputs=(*outputs,), writes=writes)
    return [call, *casts]


def _total(value: Value, after: Builder) -> Value:
    """Where a sum over slabs is kept. It has at least single precision, and is cast `after`."""
    dtype = value.layout.dtype
    wider = torch.promote_types(dtype, torch.float32)
    if not dtype.is_floating_point or wider == dtype:
        return value
    total = new_value(value.layout._replace(dtype=wider))
    after.cast(Ref.whole(total), dtype, value)
    return total


class _Trip:
    def __init__(self, placement: Placement, sizes: Assumptions) -> None:
        self._placement, self._sizes, self._cuts = placement, sizes, placement.cuts
        self._calls: list[Call] = []
        self._mirrors: dict[Value, Value] = {}
        """The whole values as the body sees them, which is as externals."""
        self._windows: dict[Value, set[Layout]] = defaultdict(set)
        """What a trip reads of each whole value."""
        self._slabs: dict[Value, dict[Span, Ref]] = defaultdict(dict)

    def body(self, outputs: list[Value]) -> tuple[Step, tuple[object, ...]]:
        """The calls so far as a loop's body, and the arguments of that loop."""
        operands = [value for value in self._mirrors if value not in outputs]
        used = [x for c in self._calls for x in leaves((c.args, (*c.kwargs.values(),), c.makes))]
        sizes = [getattr(x, "layout", x) for x in (*used, *self._mirrors.values())]
        symbols = sorted(free_symbols(sizes) - {START, ROWS}, key=str)
        mirrored = ([self._mirrors[value] for value in values] for values in (operands, outputs))
        body = loop_body(self._calls, symbols, *mirrored)
        return body, (*symbols, *map(Ref.whole, operands))

    def write(self, value: Value, rows: Size, count: Size) -> None:
        maker, first = self._placement.makers[value], _first_row(rows, count)
        target = self._whole(_rows(Ref.whole(value), self._extent(value), first, count))
        self._build(maker).write(aten.copy_.default, target, self._slab(value, first, count))

    def add(self, value: Value, total: Value, rows: Size, count: Size) -> None:
        maker = self._placement.makers[value]
        if maker.func is aten.convolution_backward.default:
            share = self._convolver(maker).weight_gradient(START, count)
        else:
            first = _first_row(rows, count)
            even = divides(count, rows)
            slabs = self._operands(maker, first, count)
            for ref, extent in () if even else self._cuts.of[maker].operands.items():
                slabs[ref] = _rows(slabs[ref], extent, START - first, ROWS)
            share = self._run(maker, slabs, count if even else ROWS)[value]
        self._build(maker).write(aten.add_.Tensor, self._whole(Ref.whole(total)), share)

    def spent(self, value: Value, sweep: Sweep, rows: Size, count: Size) -> Value | None:
        """An operand that `value` can overwrite, since each trip reads just the rows it writes."""
        if not divides(count, rows):  # the last trip would read rows that are already replaced
            return None
        own = _rows(Ref.whole(value), self._extent(value), START, count).layout
        for operand, windows in self._windows.items():
            alike = operand.layout == value.layout and operand.nbytes == value.nbytes
            if (
                alike
                and operand is not value
                and windows == {own}
                and self._placement.dies_in(operand, sweep)
            ):
                return operand
        return None

    def _build(self, call: Call) -> Builder:
        return Builder(self._calls, replace(call, forward=False))

    def _extent(self, value: Value) -> Extent:
        return self._cuts.of[self._placement.makers[value]].results[value]

    def _whole(self, ref: Ref) -> Ref:
        """A view of a value from outside the loop."""
        self._windows[ref.value].add(ref.layout)
        mirror = self._mirrors.setdefault(ref.value, replace(ref.value, external=True))
        return Ref(mirror, ref.layout)

    def _part(self, reader: Call, ref: Ref, first: Size, count: Size) -> Ref:
        """Rows of one of a call's operands."""
        extent, value = self._cuts.of[reader].operands[ref], ref.value
        if value not in self._placement.inlined:
            return self._whole(_rows(ref, extent, first, count))
        slab = self._slab(value, first, count)
        if ref.layout == value.layout:
            return slab
        if slab.layout != self._layout(value, count):
            slab = self._copy(reader, slab, self._layout(value, count))
        view = self._cuts.axes[value].view(ref.layout, extent.dim, count, self._sizes)
        assert view is not None
        return Ref(slab.value, view)

    def _copy(self, beside: Call, ref: Ref, layout: Layout) -> Ref:
        build = self._build(beside)
        return build.write(aten.copy_.default, build.empty(layout), ref)

    def _as_contiguous_as(self, whole: Ref, slab: Ref, beside: Call) -> Ref:
        has_gaps = _lies_in_order(whole.layout) and not _lies_in_order(slab.layout)
        return self._build(beside).copy(slab) if has_gaps else slab

    def _layout(self, value: Value, count: Size, extent: Extent | None = None) -> Layout:
        """That of a dense slab of `value`."""
        layout, extent = value.layout, extent or self._extent(value)
        shape = changed(layout.shape, extent.dim, count * extent.per_row)
        return dense(shape, order_of(layout, self._sizes.evaluate), layout)

    def _slab(self, value: Value, first: Size, count: Size) -> Ref:
        """Rows of a value that is made in this loop."""
        if (first, count) not in self._slabs[value]:
            maker = self._placement.makers[value]
            if maker.func is aten.convolution.default:
                made = {value: self._convolver(maker).slab(first, count)}
            elif stencil := self._cuts.of[maker].stencil:
                made = {value: self._shortened(maker, stencil, first, count)}
            else:
                made = self._run(maker, self._operands(maker, first, count), count)
            for each, slab in made.items():
                self._slabs[each][first, count] = slab
        return self._slabs[value][first, count]

    def _convolver(self, call: Call) -> Convolver:
        def part(ref: Ref, first: Size, count: Size) -> Ref:
            return self._part(call, ref, first, count)

        return Convolver(call, self._cuts.dim, part, self._whole, self._build(call), self._sizes)

    def _operands(self, call: Call, first: Size, count: Size) -> dict[Ref, Ref]:
        return {ref: self._part(call, ref, first, count) for ref in self._cuts.of[call].operands}

    def _substituted(self, call: Call, slabs: dict[Ref, Ref]) -> Call:
        def change(x: object) -> object:
            return (slabs.get(x) or self._whole(x)) if type(x) is Ref else x

        args, kwargs = map_operands(change, (call.args, call.kwargs))
        return replace(call, args=args, kwargs=kwargs, forward=False)

    def _run(self, call: Call, slabs: dict[Ref, Ref], count: Size) -> dict[Value, Ref]:
        """A call whose rows depend on the same rows of its operands alone."""
        if not (call.writes or follows_strides(call)):
            slabs = {ref: self._as_contiguous_as(ref, slab, call) for ref, slab in slabs.items()}
        part, cut = self._substituted(call, slabs), self._cuts.of[call]
        if call.writes:
            (value,), (target, *rest) = call.makes, part.args
            if target.value.external or any(x.value is target.value for x in part.refs[1:]):
                target = self._copy(call, target, self._layout(value, count))
            return {value: self._build(call).write(call.func, target, *rest, **part.kwargs)}
        made = {
            value: new_value(self._layout(value, count)) if value in cut.results else replace(value)
            for value in call.makes
        }
        self._calls.append(replace(part, outputs=tuple(v and made[v] for v in call.outputs)))
        return {value: Ref.whole(slab) for value, slab in made.items()}

    def _shortened(self, call: Call, stencil: Stencil, first: Size, count: Size) -> Ref:
        """The call as it is, on tensors cut down to the fewest periods that give these rows."""
        cut, value, (steps, step, halo) = self._cuts.of[call], call.makes[0], stencil
        periods = floor_div(cut.rows - (count + 2 * halo + step - 1), step)
        if not self._sizes.less(-1, periods):
            periods = 0
        skipped = clamp(floor_div(first - halo, step), periods)
        slabs = {
            ref: self._part(call, ref, skipped * each, cut.operands[ref].rows - periods * each)
            for ref, each in zip(call.refs, steps, strict=True)
            if ref in cut.operands
        }
        if pool := MAX_POOL_OF.get(call.func):
            gradient, x, indices = call.refs
            layout = self._layout(indices.value, cut.operands[gradient].rows - periods * steps[0],
                                  cut.operands[gradient])  # fmt: skip
            found = new_value(layout._replace(dtype=x.layout.dtype)), new_value(layout)
            args = slabs[x], *call.args[2:-1]
            self._calls.append(replace(call, func=pool, args=args, outputs=found, forward=False))
            slabs[indices] = Ref.whole(found[1])
        part, extent = self._substituted(call, slabs), cut.results[value]
        outputs = [
            new_value(self._layout(v, cut.rows - periods * step, extent)) for v in call.makes
        ]
        args = (*with_sizes(part, part.refs[0].layout.shape, outputs[0].layout.shape),)
        self._calls.append(replace(part, args=args, outputs=(*outputs,)))
        return _rows(Ref.whole(outputs[0]), extent, first - skipped * step, count)


def _lies_in_order(layout: Layout) -> bool:
    """As `Tensor.is_contiguous`, for which the stride of a dimension of size one is free."""
    return layout.agrees_with(Layout.contiguous(layout.shape, layout).strides)


def _first_row(rows: Size, count: Size) -> Size:
    return START if divides(count, rows) else clamp(START, rows - count)


def _rows(ref: Ref, extent: Extent, first: Size, count: Size) -> Ref:
    return narrow(ref, extent.dim, first * extent.per_row, count * extent.per_row)
