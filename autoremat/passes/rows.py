"""Finds the dimensions along which a call is split, for a given number of rows.

A row is one of `rows` equal, consecutive slabs of a storage: a token or an edge, say, or a whole
sample where tokens attend to each other.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from autoremat.ir.calls import Call, Evaluate, Ref, Size, Value
from autoremat.ir.dimensions import Labels, rule, scattering
from autoremat.passes.assumptions import Assumptions


class NotRowWise(Exception):
    """The calls do not work row by row, for this number of rows."""


def require(condition: bool) -> None:
    if not condition:
        raise NotRowWise


RowSizes = dict[Hashable, Size]
"""The labels along which a call is split, outermost first, each with its size."""


@dataclass(frozen=True)
class Labelled:
    """A call's tensors with the labels of their dimensions, and the labels that are split."""

    operands: list[tuple[Ref, Labels]]
    results: list[tuple[Value, Labels]]
    rows: RowSizes

    @property
    def totals(self) -> list[Value]:
        """The results to which every chunk contributes, so that only the last completes them."""
        return [value for value, labels in self.results if self.rows.keys().isdisjoint(labels)]


class RowFinder:
    """Its methods raise `NotRowWise`. What they assume of symbolic sizes is noted in `sizes`."""

    def __init__(self, rows: Size, evaluate: Evaluate) -> None:
        self._rows, self._evaluate = rows, evaluate
        self.sizes = Assumptions(evaluate)
        self._dims: dict[Ref, list[int]] = {}

    def labelled(self, call: Call, chunked: Container[Value]) -> Labelled:
        """How `call` runs on one chunk, if only that chunk exists of the `chunked` values."""
        if (found := rule(call)) is None:
            raise NotRowWise
        made = [value for value in call.outputs if value is not None]
        operands = list(zip(call.refs, found[0], strict=True))
        results = list(zip(made, found[1], strict=True))
        partial = [(ref, labels) for ref, labels in operands if ref.value in chunked]
        first, labels = next(iter(partial or [(Ref.whole(v), x) for v, x in results] or operands))
        rows = {labels[dim]: first.layout.shape[dim] for dim in self.dims(first)}
        require(None not in rows)
        for ref, labels in partial:
            self.matching_dims(ref, labels, rows)
        if call.writes and scattering(call) and rows.keys().isdisjoint(operands[0][1]):
            target, labels = operands[0]
            require(target.layout == target.value.layout)
            results = [(call.makes[0], labels)]
        else:
            require(all(before in chunked for before, _ in call.writes))
        return Labelled(operands, results, rows)

    def matching_dims(self, ref: Ref, labels: Labels, rows: RowSizes) -> list[int]:
        """The same as `dims`, provided that they are the dimensions that the call splits."""
        dims = self.dims(ref)
        require([labels[dim] for dim in dims] == list(rows))
        require(all(self.sizes.equal(ref.layout.shape[dim], rows[labels[dim]]) for dim in dims))
        return dims

    def dims(self, ref: Ref) -> list[int]:
        """The dimensions of `ref` that run over all rows of its storage, outermost first."""
        if ref not in self._dims:
            self._dims[ref] = self._find_dims(ref)
        return self._dims[ref]

    def in_line(self, sizes: Iterable[Size], strides: Iterable[Size]) -> bool:
        """Whether nested dimensions can be walked with one stride."""
        pairs = pairwise(zip(sizes, strides, strict=True))
        return all(self.sizes.equal(outer, size * inner) for (_, outer), (size, inner) in pairs)

    def _find_dims(self, ref: Ref) -> list[int]:
        shape, strides, offset, dtype, _ = ref.layout
        now, nbytes = ref.layout.at(self._evaluate), ref.value.nbytes
        pitch = self._evaluate(nbytes) // dtype.itemsize // self._evaluate(self._rows)
        dims = [d for d, n in enumerate(now.shape) if n > 1 and n * now.strides[d] > pitch]
        dims.sort(key=lambda dim: -now.strides[dim])
        require(bool(dims))
        innermost = strides[dims[-1]]
        reach = offset + sum((n - 1) * strides[d] for d, n in enumerate(shape) if d not in dims)
        covered = math.prod(shape[dim] for dim in dims) * innermost * dtype.itemsize
        require(self.sizes.equal(covered, nbytes) and self.sizes.less(reach, innermost))
        require(self.in_line([shape[d] for d in dims], [strides[d] for d in dims]))
        return dims


def needed_whole(call: Call, evaluate: Evaluate) -> list[Value]:
    """The values of which no split lets `call` work on a chunk, such as the table of a gather."""
    if (found := rule(call)) is None:
        return [*call.reads, *call.makes]
    made = (Ref.whole(value) for value in call.outputs if value is not None)
    whole = []
    for ref, labels in zip((*call.refs, *made), (*found[0], *found[1]), strict=True):
        if None in labels:
            now = ref.layout.at(evaluate)
            strides = [step if n > 1 else 0 for n, step in zip(*now[:2], strict=True)]
            if labels[strides.index(max(strides))] is None:
                whole.append(ref.value)
    return whole
