"""The workspace that a kernel is likely to need, so that one which cannot fit is not run to see.

These estimates err on the low side.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from autoremat.compat import _torch
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Layout
from autoremat.ir.operators import by_name
from autoremat.ir.step import Fused

aten = torch.ops.aten


def likely_workspace_bytes(kernel: Kernel, runs_here: bool) -> int:
    """Unless the kernel `runs_here`, its tensors only stand for those of another device."""
    if isinstance(kernel.func, Fused):
        return kernel.func.likely_workspace_bytes(kernel.args)
    if kernel.func is aten.sum.dim_IntList and kernel.accelerator:
        return _staged_bytes(kernel)
    is_convolution = kernel.packet in (aten.convolution, aten.convolution_backward)
    if not is_convolution or not any(kernel.outputs[:2]):  # a call may not have run yet
        return 0
    return max(_reordered_bytes(kernel), _unfolded_bytes(kernel) if runs_here else 0)


def _staged_bytes(kernel: Kernel) -> int:
    """A GPU that adds up the columns of many rows, as for a bias's gradient, stages the sums.

    The figures follow from `setReduceConfig` in ATen/native/cuda/Reduce.cuh.
    """
    x, dims = kernel.args[:2]
    reduced = [(x.shape[dim], x.strides[dim]) for dim in dims or ()] if x.shape else []
    by_column = all(stride != 1 for _, stride in reduced)
    rows = math.prod(size for size, _ in reduced)
    staged = by_column and rows >= 1024 and x.numel % (4 * rows) == 0
    return min(8 * x.numel, 128 << 20) if staged else 0


def _reordered_bytes(kernel: Kernel) -> int:
    """A convolution copies an input that has its channels first, if its result has not."""
    result = next(filter(None, kernel.outputs))
    x = kernel.operands[kernel.packet is aten.convolution_backward]
    channels_last = len(result.shape) > 3 and result.strides[1] == 1 and min(result.shape[1:]) > 1
    differs = channels_last and x.shape[1] > 1 and x.strides[1] != 1
    return x.numel * x.dtype.itemsize if differs else 0


def _unfolded_bytes(kernel: Kernel) -> int:
    """Where no library takes a convolution, PyTorch copies a sample for each tap of the kernel."""
    named = by_name(kernel.func, kernel.args, dict(kernel.kwargs))
    x, weight = named["input"], named["weight"]
    y: Any = named.get("grad_output") or kernel.outputs[0]
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    geometry = {name: named[name] for name in names}
    with _torch.no_function_modes(), _torch.no_dispatch_modes():
        unfolds = _torch.convolution_unfolds(_shaped(x), _shaped(weight), **geometry)
    if not unfolds or math.prod(weight.shape[2:]) == 1:
        return 0
    pixels = math.prod((x if named["transposed"] else y).shape[2:])
    return math.prod(weight.shape[1:]) * pixels * x.dtype.itemsize


def _shaped(layout: Layout) -> torch.Tensor:
    """A tensor of this shape, with one element of memory."""
    return torch.empty((), dtype=layout.dtype, device=layout.device).expand(layout.shape)
