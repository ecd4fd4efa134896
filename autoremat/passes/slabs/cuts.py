"""Finds the axis along which each tensor is cut, and how each call's operands follow it."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import torch

from autoremat.ir.build import fills
from autoremat.ir.calls import Call, Ref, Size, Value
from autoremat.ir.dimensions import SIZE_ARGUMENT, rule, scattering
from autoremat.ir.stencils import MAX_POOL_OF, Stencil, is_stencil, stencil
from autoremat.ir.step import Step
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.slabs.windows import RowAxis
from autoremat.passes.tidy import has_effect

aten = torch.ops.aten

BATCH, SPATIAL = 0, 2
"""The dimensions along which a convolution can be cut."""


@dataclass(frozen=True)
class Extent:
    """Where a tensor argument or a result has its rows, and how many."""

    dim: int
    rows: Size
    per_row: Size = 1
    """More than one where a view has merged the rows with inner dimensions."""


@dataclass(frozen=True)
class Cut:
    """How a call runs on some of its `rows`."""

    rows: Size
    operands: dict[Ref, Extent]
    """The operands that are cut. The others are read whole."""
    results: dict[Value, Extent]
    """The results that are cut. Any other is the sum of what the slabs give."""
    stencil: Stencil | None = None


def operands_read(call: Call) -> list[Ref]:
    """All but a max pool's indices, which each slab of its gradient finds again."""
    return call.refs[:2] if call.func in MAX_POOL_OF else call.refs


class Cuts:
    """How each call is cut. Axes start at the `convolutions`, and pass from operands to results."""

    def __init__(
        self, step: Step, convolutions: Collection[Call], dim: int, sizes: Assumptions
    ) -> None:
        self.dim, self._sizes = dim, sizes
        self.axes: dict[Value, RowAxis] = {}
        self.of: dict[Call, Cut] = {}
        edited = {old for call in step.calls for old, _ in call.writes if old.external}
        for call in step.calls:
            cut = None
            if call in convolutions:
                cut = self._convolution(call)
            elif is_stencil(call):
                cut = self._stencil(call)
            elif call.func not in (aten.convolution.default, aten.convolution_backward.default):
                cut = self._labelled(call)
            if cut and not has_effect(call) and edited.isdisjoint(call.reads):
                self.of[call] = cut
                for value, extent in cut.results.items():
                    stride = value.layout.strides[extent.dim]
                    self.axes[value] = RowAxis(extent.rows, stride * extent.per_row)
            elif call.makes and call.refs:
                self._inherit(call.refs[0].value, call.makes[-1], call.outputs[0])

    def _inherit(self, source: Value, *results: Value | None) -> None:
        """A call that is not cut, such as a norm, gives the axis to a result of the same size."""
        for value in results if source in self.axes else ():
            if value is not None and value.nbytes == source.nbytes:
                self.axes[value] = self.axes[source]

    def _extent(self, tensor: Ref | Value) -> Extent:
        return Extent(self.dim, tensor.layout.shape[self.dim])

    def _checked(self, cut: Cut) -> Cut | None:
        whole = all(fills(Ref.whole(value)) for value in cut.results)
        return cut if whole and self._sizes.evaluate(cut.rows) > 1 else None

    def _convolution(self, call: Call) -> Cut | None:
        forward = call.func is aten.convolution.default
        operands = {ref: self._extent(ref) for ref in call.refs[: 1 if forward else 2]}
        results = {value: self._extent(value) for value in call.makes if forward}
        leader = call.makes[0] if forward else call.refs[0]
        return self._checked(Cut(self._extent(leader).rows, operands, results))

    def _stencil(self, call: Call) -> Cut | None:
        found: Stencil | None = Stencil((1,) * len(call.refs), 1, 0)
        if self.dim != BATCH:
            found = stencil(call, self._sizes.evaluate, self._sizes.equal, self._sizes.less)
        operands = {ref: self._extent(ref) for ref in operands_read(call)}
        extent = self._extent(result := call.makes[0])
        return found and self._checked(Cut(extent.rows, operands, {result: extent}, found))

    def _labelled(self, call: Call) -> Cut | None:
        if self.axes.keys().isdisjoint(call.reads) or call.func in SIZE_ARGUMENT:
            return None
        if (labelled := rule(call)) is None or len(call.makes) != len(labelled[1] or call.writes):
            return None
        operand_labels = list(zip(call.refs, labelled[0], strict=True))
        if call.writes and call.refs[0].layout != call.makes[0].layout:
            return None
        for ref, labels in operand_labels:
            axis = self.axes.get(ref.value)
            dim = axis.dim_in(ref.layout, self._sizes.evaluate) if axis else None
            if axis and dim is not None and labels[dim] is not None:
                results = zip(call.makes, labelled[1] or labelled[0][:1], strict=True)
                size = ref.layout.shape[dim]
                cut = self._along(labels[dim], size, axis.rows, operand_labels, list(results))
                adds_onto = call.writes or scattering(call)  # the slabs' results are no plain sum
                return None if cut and adds_onto and not cut.results else cut
        return None

    def _along(
        self,
        label: Hashable,
        size: Size,
        rows: Size,
        operands: list[tuple[Ref, tuple[Hashable, ...]]],
        results: list[tuple[Value, tuple[Hashable, ...]]],
    ) -> Cut | None:
        if not (per_row := self._sizes.quotient(size, rows)):
            return None
        cut = Cut(rows, {}, {})
        for ref, labels in operands:
            if label in labels and ref.layout.shape[dim := labels.index(label)] != 1:
                if not self._sizes.equal(ref.layout.shape[dim], size):
                    return None
                cut.operands[ref] = Extent(dim, rows, per_row)
        for ref, labels in operands:  # one tensor may play two parts, as in `x @ x`
            if ref in cut.operands and labels[cut.operands[ref].dim] != label:
                return None
        for value, labels in results:
            if label in labels:
                if not self._sizes.equal(value.layout.shape[dim := labels.index(label)], size):
                    return None
                cut.results[value] = Extent(dim, rows, per_row)
        return self._checked(cut)
