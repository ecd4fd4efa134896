"""Turns calls into one call that runs them on a chunk of rows at a time.

A row is one of `rows` equal, consecutive slabs of each storage that the calls make: a token, say,
or a whole sample where tokens attend to each other.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import sympy
import torch

from autoremat.capture.ir import (
    Call,
    Evaluate,
    Layout,
    Ref,
    Size,
    Value,
    free_symbols,
    map_operands,
)
from autoremat.capture.step import ROWS, START, Loop, Step
from autoremat.rewrite.build import Builder, new_value
from autoremat.rewrite.dimensions import SIZE_ARGUMENT, Labels, rule

aten = torch.ops.aten


class NotRowWise(Exception):
    """The calls do not work row by row, for this number of rows."""


def make_loop(
    calls: Sequence[Call],
    exported: Collection[Value],
    rows: Size,
    chunks: int,
    evaluate: Evaluate,
    replayed: Collection[Call] = (),
) -> tuple[Call, dict[Value, Value]]:
    """The loop, and for each of the `exported` values the output of the loop that stands for it.

    Such an output is a new value. Where it is a sum, it has at least single precision.
    """
    body = _Body(exported, rows, evaluate)
    for call in calls:
        body.add(call, is_replay=call in replayed)
    outer = [*body.operands, *body.outputs.values()]
    step = Step(
        inputs=(START, ROWS, *body.symbols(), *(body.mirrors[value] for value in outer)),
        input_names=(
            "start", "rows", *map(str, body.symbols()),
            *(f"in_{n}" for n in range(len(body.operands))),
            *(f"out_{n}" for n in range(len(body.outputs))),
        ),
        calls=tuple(body.calls),
    )  # fmt: skip
    outputs = tuple(body.outputs.values())
    sums = frozenset(n for n, value in enumerate(body.outputs) if value in body.sums)
    loop = Loop(step, rows, chunks, sums)
    args = (*body.symbols(), *map(Ref.whole, body.operands))
    last = calls[-1]
    return Call(loop, args, {}, outputs, (), last.forward, last.module, last.source), body.outputs


class _Body:
    def __init__(self, exported: Collection[Value], rows: Size, evaluate: Evaluate) -> None:
        self.exported, self.rows, self.evaluate = exported, rows, evaluate
        self.calls: list[Call] = []
        self.chunks: dict[Value, Value] = {}
        """For each value made in the loop, the part of it that one trip makes."""
        self.sums: set[Value] = set()
        self.operands: dict[Value, None] = {}
        self.outputs: dict[Value, Value] = {}
        self.mirrors: dict[Value, Value] = {}
        """Operands and outputs as the body sees them, which is as externals."""

    def symbols(self) -> list[sympy.Symbol]:
        sizes = [getattr(x, "layout", x) for call in self.calls for x in (*call.refs, *call.args)]
        sizes += [*(value.layout for value in self.mirrors.values())]
        sizes += [value.layout for value in self.chunks.values()]
        return sorted(free_symbols(sizes) - {START, ROWS}, key=str)

    def add(self, call: Call, is_replay: bool) -> None:
        labelled = rule(call)
        if labelled is None or any(before not in self.chunks for before, _ in call.writes):
            raise NotRowWise
        results = [value for value in call.outputs if value is not None]
        operand_labels, result_labels = labelled
        row_labels, extent = self._row_labels(call, operand_labels, results, result_labels)
        chunked = iter(
            [
                self._operand(ref, labels, row_labels, extent)
                for ref, labels in zip(call.refs, operand_labels, strict=True)
            ]
        )
        args, kwargs = map_operands(
            lambda x: next(chunked) if type(x) is Ref else x, (call.args, call.kwargs)
        )
        for value, labels in zip(results, result_labels, strict=True):
            self._declare(value, labels, row_labels)
        for before, after in call.writes:
            self.chunks[after] = replace(self.chunks[before])

        part = replace(
            call,
            args=self._resized(call, args),
            kwargs=kwargs,
            outputs=tuple(value and self.chunks[value] for value in call.outputs),
            writes=tuple((self.chunks[old], self.chunks[new]) for old, new in call.writes),
            forward=False,
        )
        self.calls.append(part)
        for value in call.makes:
            if value in self.exported and not is_replay:
                self._export(value, part)

    def _row_labels(
        self,
        call: Call,
        operand_labels: list[Labels],
        results: list[Value],
        result_labels: list[Labels],
    ) -> tuple[Labels, Size]:
        """The labels along which `call` is split, outermost first, and their joint extent."""
        tensors = [
            pair
            for pair in zip(call.refs, operand_labels, strict=True)
            if pair[0].value in self.chunks
        ]
        tensors += zip(map(Ref.whole, results), result_labels, strict=True)
        ref, labels = tensors[0]
        dims = self._row_dims(ref)
        row_labels = tuple(labels[dim] for dim in dims)
        if None in row_labels:
            raise NotRowWise
        return row_labels, math.prod(ref.layout.shape[dim] for dim in dims)

    def _row_dims(self, ref: Ref) -> list[int]:
        """The dimensions of `ref` that run over all rows of its storage, outermost first."""
        shape, strides, offset, dtype, _ = ref.layout.at(self.evaluate)
        numel = self.evaluate(ref.value.nbytes) // dtype.itemsize
        pitch, remainder = divmod(numel, self.evaluate(self.rows))
        dims = [d for d, n in enumerate(shape) if n > 1 and n * strides[d] > pitch]
        dims.sort(key=lambda dim: -strides[dim])
        if remainder or not dims or ref.value in self.sums:
            raise NotRowWise
        innermost = strides[dims[-1]]
        reach = offset + sum((n - 1) * strides[d] for d, n in enumerate(shape) if d not in dims)
        if (
            math.prod(shape[d] for d in dims) * innermost != numel
            or pitch % innermost
            or reach >= innermost
        ):
            raise NotRowWise
        return dims

    def _operand(self, ref: Ref, labels: Labels, row_labels: Labels, extent: Size) -> Ref:
        dims = [labels.index(label) for label in row_labels if label in labels]
        if ref.value in self.chunks:
            if dims != self._row_dims(ref) or len(dims) != len(row_labels):
                raise NotRowWise
            return Ref(self.chunks[ref.value], self._narrowed(ref.layout, dims, first_row=0))
        self.operands[ref.value] = None
        own_extent = self.evaluate(math.prod(ref.layout.shape[dim] for dim in dims))
        if own_extent == 1:  # the same for every row
            return Ref(self._mirror(ref.value), ref.layout)
        if own_extent != self.evaluate(extent):
            raise NotRowWise
        return Ref(self._mirror(ref.value), self._narrowed(ref.layout, dims, START))

    def _declare(self, value: Value, labels: Labels, row_labels: Labels) -> None:
        dims = [labels.index(label) for label in row_labels if label in labels]
        if not dims:
            self.sums.add(value)
            self.chunks[value] = replace(value)
        elif len(dims) == len(row_labels) and dims == self._row_dims(Ref.whole(value)):
            self.chunks[value] = new_value(self._narrowed(value.layout, dims, first_row=0))
        else:
            raise NotRowWise

    def _narrowed(self, layout: Layout, dims: list[int], first_row: Size) -> Layout:
        """ROWS rows of `layout`, all along the last of `dims`, so that its rank stays."""
        shape, strides, last = list(layout.shape), list(layout.strides), dims[-1]
        at = layout.at(self.evaluate)
        if any(at.strides[a] != at.shape[b] * at.strides[b] for a, b in pairwise(dims)):
            raise NotRowWise
        per_row = self._per_row(math.prod(shape[dim] for dim in dims))
        shape[last] = ROWS * per_row
        for dim in dims[:-1]:
            shape[dim], strides[dim] = 1, shape[last] * strides[last]
        offset = layout.offset + (first_row * per_row * strides[last] if first_row != 0 else 0)
        return layout._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def _per_row(self, extent: Size) -> Size:
        ratio = sympy.cancel(sympy.sympify(extent) / self.rows)
        if sympy.denom(ratio) == 1:
            return ratio
        # Ids and labels have symbols of their own, but the operator that joins them equates those.
        if self.evaluate(extent) == self.evaluate(self.rows):
            return 1
        raise NotRowWise

    def _resized(self, call: Call, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if call.func is aten.empty_strided.default:
            return tuple(self.chunks[call.makes[0]].layout[:2])
        if (position := SIZE_ARGUMENT.get(call.func)) is not None:
            return (
                *args[:position],
                self.chunks[call.makes[0]].layout.shape,
                *args[position + 1 :],
            )
        return args

    def _mirror(self, value: Value) -> Value:
        return self.mirrors.setdefault(value, replace(value, external=True))

    def _export(self, value: Value, part: Call) -> None:
        layout, chunk = value.layout, Ref.whole(self.chunks[value])
        build = Builder(self.calls, part)
        if value not in self.sums:
            output = self.outputs[value] = new_value(layout)
            rows = self._narrowed(layout, self._row_dims(Ref.whole(value)), START)
            build.write(aten.copy_.default, Ref(self._mirror(output), rows), chunk)
        else:
            wide = torch.promote_types(layout.dtype, torch.float32)
            dtype = wide if layout.dtype.is_floating_point else layout.dtype
            output = self.outputs[value] = new_value(layout._replace(dtype=dtype))
            total = Ref.whole(self._mirror(output))
            if part.func is aten.mm.default and dtype == layout.dtype:
                self.calls.pop()
                build.write(aten.addmm_.default, total, *part.args)
            else:
                build.write(aten.add_.Tensor, total, chunk)
