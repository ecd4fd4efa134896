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
from autoremat.ir.stencils import MAX_POOL_OF, Stencil, with_sizes
from autoremat.ir.step import ROWS, START, Loop, Step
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
    trip, outputs, sums = _Trip(placement, sizes), [], set[int]()
    casts: list[Call] = []
    count = ceil_div(rows, slabs)
    for sink in sweep.sinks:
        for value in placement.exported(sink):
            output, dtype = value, value.layout.dtype
            if value in placement.cuts.of[sink].results:
                trip.write(value, rows, count)
            else:
                wider = torch.promote_types(dtype, torch.float32)
                if dtype.is_floating_point and wider != dtype:
                    output = new_value(value.layout._replace(dtype=wider))
                    Builder(casts, sink).cast(Ref.whole(output), dtype, value)
                sums.add(len(outputs))
                trip.add(value, output, rows, count)
            outputs.append(output)

    operands = [value for value in trip.mirrors if value not in outputs]
    symbols = sorted(free_symbols(trip.sizes_used()) - {START, ROWS}, key=str)
    body = Step(
        inputs=(START, ROWS, *symbols, *(trip.mirrors[value] for value in (*operands, *outputs))),
        input_names=(
            *("start", "rows", *map(str, symbols)),
            *(f"in_{n}" for n in range(len(operands))),
            *(f"out_{n}" for n in range(len(outputs))),
        ),
        calls=tuple(trip.calls),
    )
    loop, args = Loop(body, rows, slabs, frozenset(sums)), (*symbols, *map(Ref.whole, operands))
    return [replace(last, func=loop, args=args, kwargs={}, outputs=(*outputs,), writes=()), *casts]


class _Trip:
    def __init__(self, placement: Placement, sizes: Assumptions) -> None:
        self._placement, self._sizes, self._cuts = placement, sizes, placement.cuts
        self.calls: list[Call] = []
        self.mirrors: dict[Value, Value] = {}
        """The whole values as the body sees them, which is as externals."""
        self._slabs: dict[Value, dict[Span, Ref]] = defaultdict(dict)

    def sizes_used(self) -> list[object]:
        operands = [x for c in self.calls for x in leaves((c.args, (*c.kwargs.values(),), c.makes))]
        return [getattr(x, "layout", x) for x in (*operands, *self.mirrors.values())]

    def write(self, value: Value, rows: Size, count: Size) -> None:
        maker, first = self._placement.makers[value], _first_row(rows, count)
        target = _rows(self._whole(Ref.whole(value)), self._extent(value), first, count)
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

    def _build(self, call: Call) -> Builder:
        return Builder(self.calls, replace(call, forward=False))

    def _extent(self, value: Value) -> Extent:
        return self._cuts.of[self._placement.makers[value]].results[value]

    def _whole(self, ref: Ref) -> Ref:
        mirror = self.mirrors.setdefault(ref.value, replace(ref.value, external=True))
        return Ref(mirror, ref.layout)

    def _part(self, reader: Call, ref: Ref, first: Size, count: Size) -> Ref:
        """Rows of one of a call's operands."""
        extent, value = self._cuts.of[reader].operands[ref], ref.value
        if value not in self._placement.inlined:
            return _rows(self._whole(ref), extent, first, count)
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
        self.calls.append(replace(part, outputs=tuple(v and made[v] for v in call.outputs)))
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
            self.calls.append(replace(call, func=pool, args=args, outputs=found, forward=False))
            slabs[indices] = Ref.whole(found[1])
        part, extent = self._substituted(call, slabs), cut.results[value]
        outputs = [
            new_value(self._layout(v, cut.rows - periods * step, extent)) for v in call.makes
        ]
        args = (*with_sizes(part, part.refs[0].layout.shape, outputs[0].layout.shape),)
        self.calls.append(replace(part, args=args, outputs=(*outputs,)))
        return _rows(Ref.whole(outputs[0]), extent, first - skipped * step, count)


def _first_row(rows: Size, count: Size) -> Size:
    return START if divides(count, rows) else clamp(START, rows - count)


def _rows(ref: Ref, extent: Extent, first: Size, count: Size) -> Ref:
    return narrow(ref, extent.dim, first * extent.per_row, count * extent.per_row)
