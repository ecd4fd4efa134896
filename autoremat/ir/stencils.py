"""Pooling and upsampling: which rows of the input each row of the result depends on.

These operators commute with a shift. Take whole periods off the ends of their tensors, and the same
call gives the same rows, except within a halo of each new edge.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from autoremat.ir.calls import Call, Evaluate, Size
from autoremat.ir.operators import argument

aten = torch.ops.aten

# Nearest neighbours are found by a float32 product, which is exact up to these.
_LARGEST_FACTOR, _LONGEST = 8, 1 << 22


class Stencil(NamedTuple):
    """A call along its first spatial dimension."""

    steps: tuple[int, ...]
    """The rows in a period, for each tensor argument."""
    result_step: int
    halo: int
    """In rows of the result."""


Compare = Callable[[Size, Size], bool]

MAX_POOL_OF = {
    aten.max_pool2d_with_indices_backward.default: aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices_backward.default: aten.max_pool3d_with_indices.default,
}
"""For each backward operator, the forward one that makes its indices."""

_POOLS = {
    **dict.fromkeys((aten.max_pool2d_with_indices.default, aten.avg_pool2d.default), 4),
    **dict.fromkeys((aten.max_pool3d_with_indices.default, aten.avg_pool3d.default), 5),
}
_POOL_BACKWARDS = {backward: _POOLS[pool] for backward, pool in MAX_POOL_OF.items()} | {
    aten.avg_pool2d_backward.default: 4,
    aten.avg_pool3d_backward.default: 5,
}
"""Each with the rank of its tensors, if they have a batch dimension."""

_REACHES = {
    **{f"upsample_nearest{rank}d": 0 for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": 0 for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 1,
    "upsample_trilinear3d": 1,
    "upsample_bicubic2d": 2,
}
"""How many rows on either side of its nearest one an upsampled row reads."""
_UPSAMPLINGS = {getattr(aten, name).default: reach for name, reach in _REACHES.items()}
_UPSAMPLING_BACKWARDS = {
    getattr(aten, f"{name}_backward").default: reach for name, reach in _REACHES.items()
}
_SCALE_OF_FIRST_DIMENSION = {3: "scales", 4: "scales_h", 5: "scales_d"}


def is_stencil(call: Call) -> bool:
    """Whether this is a pooling or an upsampling of a batch, or the gradient of one."""
    if rank := _POOLS.get(call.func) or _POOL_BACKWARDS.get(call.func):
        return len(call.refs[0].layout.shape) == rank
    return call.func in _UPSAMPLINGS or call.func in _UPSAMPLING_BACKWARDS


def stencil(call: Call, evaluate: Evaluate, equal: Compare, less: Compare) -> Stencil | None:
    """None for an upsampling whose weights differ from one period to the next."""
    if call.func in _POOLS or call.func in _POOL_BACKWARDS:
        return _pooling(call)
    backward = call.func in _UPSAMPLING_BACKWARDS
    shapes = call.refs[0].layout.shape, call.makes[0].layout.shape
    few, many = (shape[2] for shape in (shapes[::-1] if backward else shapes))
    factor = evaluate(many) // evaluate(few)
    scale = argument(call, _SCALE_OF_FIRST_DIMENSION[len(shapes[0])])
    regular = not argument(call, "align_corners") and scale in (None, factor)
    if not regular or factor > _LARGEST_FACTOR:
        return None
    if not equal(many, few * factor) or not less(many, _LONGEST):
        return None
    if backward:
        return Stencil((factor,), 1, _UPSAMPLING_BACKWARDS[call.func])
    return Stencil((1,), factor, factor * _UPSAMPLINGS[call.func])


def _pooling(call: Call) -> Stencil | None:
    kernel, padding = argument(call, "kernel_size")[0], argument(call, "padding")[0]
    stride = (argument(call, "stride") or (kernel,))[0]
    dilation = (argument(call, "dilation") or (1,))[0]
    if not all(isinstance(n, int) for n in (kernel, padding, stride, dilation)):
        return None
    if call.func in _POOLS:
        return Stencil((stride,), 1, -(-padding // stride) + argument(call, "ceil_mode"))
    return Stencil((1, stride, 1)[: len(call.refs)], stride, dilation * (kernel - 1))


def with_sizes(call: Call, operand: tuple[Size, ...], result: tuple[Size, ...]) -> list[object]:
    """The call's arguments, for a first operand and a result of these shapes."""
    args = list(call.args)
    if call.func in _UPSAMPLINGS:
        args[1] = result[2:]
    elif call.func in _UPSAMPLING_BACKWARDS:
        args[1:3] = operand[2:], result
    return args
