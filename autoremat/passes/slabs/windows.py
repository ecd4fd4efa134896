"""Layout arithmetic for slabs: runs of consecutive rows along one dimension of a tensor."""

from __future__ import annotations

from dataclasses import dataclass

from autoremat.compat._sizes import FloorDiv, Max, Min
from autoremat.ir.calls import Evaluate, Layout, Ref, Size
from autoremat.passes.assumptions import Assumptions

Order = list[int]
"""A tensor's dimensions from the outermost in memory to the innermost."""


def floor_div(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else FloorDiv(size, divisor)


def ceil_div(size: Size, divisor: int) -> Size:
    return floor_div(size + divisor - 1, divisor)


def clamp(first: Size, highest: Size) -> Size:
    """The nearest number to `first` from 0 to `highest`."""
    return 0 if highest == 0 else Max(0, Min(first, highest))


def divides(count: Size, rows: Size) -> bool:
    """Whether slabs of `count` rows cover `rows` with none left over, whatever the sizes."""
    return isinstance(count, int) and isinstance(rows, int) and rows % count == 0


def changed(sizes: tuple[Size, ...], dim: int, size: Size) -> tuple[Size, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])


def narrow(ref: Ref, dim: int, first: Size, count: Size) -> Ref:
    shape, strides, offset, _, _ = layout = ref.layout
    shape, offset = changed(shape, dim, count), offset + first * strides[dim]
    return Ref(ref.value, layout._replace(shape=shape, offset=offset))


def order_of(layout: Layout, evaluate: Evaluate) -> Order:
    shape, strides, *_ = layout
    return sorted(range(len(shape)), key=lambda d: (-evaluate(strides[d]), -evaluate(shape[d])))


def dense(shape: tuple[Size, ...], order: Order, like: Layout) -> Layout:
    """A layout without gaps, with the type and the device of `like`."""
    stored = Layout.contiguous(tuple(shape[dim] for dim in order), like)
    strides = tuple(stored.strides[order.index(dim)] for dim in range(len(shape)))
    return stored._replace(shape=shape, strides=strides)


@dataclass(frozen=True)
class RowAxis:
    """Sees a storage as an array of shape `[outer, rows, pitch]`, to be cut along the middle."""

    rows: Size
    pitch: Size

    def dim_in(self, layout: Layout, evaluate: Evaluate) -> int | None:
        """The dimension of a view that runs over all the rows, perhaps several times in each."""
        shape, strides, *_ = layout.at(evaluate)
        rows, pitch = evaluate(self.rows), evaluate(self.pitch)
        dims = (d for d, n in enumerate(shape) if n % rows == 0 and n * strides[d] == rows * pitch)
        return next(dims, None)

    def view(self, layout: Layout, dim: int, count: Size, sizes: Assumptions) -> Layout | None:
        """A view of the whole storage, as a view of a dense slab of `count` rows."""
        period, step = self.rows * self.pitch, layout.strides[dim]
        per_row = sizes.quotient(layout.shape[dim], self.rows)
        if not per_row or not sizes.equal(per_row * step, self.pitch):
            return None
        strides, reach = list(layout.strides), 0
        for other, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            if other == dim:
                continue
            if sizes.evaluate(stride) < sizes.evaluate(period):
                reach += (size - 1) * stride
            elif (periods := sizes.quotient(stride, period)) is not None:
                strides[other] = periods * count * self.pitch
            else:
                return None
        offset = layout.offset
        if offset != 0 and (periods := sizes.quotient(offset, period)) is not None:
            offset = periods * count * self.pitch
        else:
            reach += offset
        if not sizes.less(reach, step):
            return None
        shape = changed(layout.shape, dim, count * per_row)
        return layout._replace(shape=shape, strides=tuple(strides), offset=offset)
