"""Views written as permutations, reshapes and slices. Inductor cannot fuse across `as_strided`."""

from __future__ import annotations

from itertools import pairwise

import sympy
import torch
from torch import fx

from autoremat.ir.calls import Layout, Size, Value, map_operands
from autoremat.ir.emit import Emitter

aten = torch.ops.aten


class _NoGrid(Exception):
    """The view's strides do not divide each other."""


class ViewingEmitter(Emitter):
    def _new_view(self, tensor: fx.Node, value: Value, layout: Layout) -> fx.Node:
        try:
            return self._through_grid(tensor, value.layout, layout)
        except _NoGrid:
            return super()._new_view(tensor, value, layout)

    def _through_grid(self, tensor: fx.Node, root: Layout, layout: Layout) -> fx.Node:
        """See the storage as a grid with the view's strides, and cut the view out of that."""
        if layout.dtype != root.dtype:
            raise _NoGrid
        dims = [
            d for d in _outermost_first(layout) if layout.shape[d] != 1 and layout.strides[d] != 0
        ]
        pitches = [root.numel, *(layout.strides[dim] for dim in dims), 1]
        grid = [_quotient(outer, inner) for outer, inner in pairwise(pitches)]
        node = self._sized(aten.permute.default, tensor, _outermost_first(root))
        node = self._sized(aten.view.default, node, grid)
        offset = layout.offset
        for axis, count in enumerate([*(layout.shape[dim] for dim in dims), 1]):
            start, offset = _divide(offset, pitches[axis + 1])
            if _typical(start + count) > _typical(grid[axis]):
                raise _NoGrid
            if count != grid[axis]:
                node = self._sized(aten.slice.Tensor, node, axis, start, start + count)
        order = sorted(range(len(dims)), key=dims.__getitem__)
        node = self._sized(aten.permute.default, node, [*order, len(dims)])
        shape = [n if dim in dims else 1 for dim, n in enumerate(layout.shape)]
        return self._sized(
            aten.expand.default, self._sized(aten.view.default, node, shape), layout.shape
        )

    def _sized(self, func: object, tensor: fx.Node, *args: object) -> fx.Node:
        return self.node(func, tensor, *map_operands(self.operand, args))


def _typical(size: Size) -> int:
    """A number for a symbolic stride, good enough to put a tensor's strides in order."""
    if isinstance(size, int):
        return size
    return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(1 << 20))))


def _outermost_first(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -_typical(layout.strides[dim]))


def _quotient(outer: Size, inner: Size) -> Size:
    quotient = sympy.cancel(sympy.sympify(outer) / inner)
    if sympy.denom(quotient) != 1:
        raise _NoGrid
    return int(quotient) if quotient.is_Integer else sympy.factor(quotient)


def _divide(offset: Size, pitch: Size) -> tuple[Size, Size]:
    if isinstance(offset, int) and isinstance(pitch, int):
        return divmod(offset, pitch)
    return (0, offset) if _typical(offset) < _typical(pitch) else (_quotient(offset, pitch), 0)
