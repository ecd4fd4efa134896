"""Corrects PyTorch's fake kernels where they lay out a result otherwise than the real ones.

A trace with a case that is not listed is caught when its kernels are measured, and is recorded.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from autoremat.compat import _torch

aten = torch.ops.aten

# The real kernels return their first result contiguous, while the fake ones follow their input.
_ALWAYS_CONTIGUOUS = {aten.native_layer_norm_backward.default}

# Their first result is contiguous too, unless the input at this position is channels-last on a CPU.
_GROUP_NORMS = {aten.native_group_norm.default: 0, aten.native_group_norm_backward.default: 1}

# The same goes for these on a CPU. A GPU's follow their input, as the fake ones do.
_BATCH_NORMS = {aten.native_batch_norm.default: 0, aten.native_batch_norm_backward.default: 1}

# These have no fake kernel for symbolic sizes. Their third argument is the shape of their result,
# which for some is channels-last if the gradient is.
_UPSAMPLING_BACKWARDS = {
    aten.upsample_bicubic2d_backward.default: False,
    aten.upsample_bilinear2d_backward.default: True,
    aten.upsample_linear1d_backward.default: False,
    aten.upsample_nearest1d_backward.default: False,
    aten.upsample_nearest3d_backward.default: False,
    aten.upsample_trilinear3d_backward.default: True,
}


def fake_result(func: Any, args: Any, kwargs: Any) -> Any:
    varying = any(type(n) is torch.SymInt for x in args if isinstance(x, Tensor) for n in x.shape)
    if varying and func in _UPSAMPLING_BACKWARDS:
        follows = _UPSAMPLING_BACKWARDS[func]
        layout = _torch.suggest_memory_format(args[0]) if follows else torch.contiguous_format
        return torch.empty_like(args[0].new_empty(args[2]), memory_format=layout)
    with _torch.python_meta_kernels() if varying else contextlib.nullcontext():
        result = func(*args, **kwargs)
    if func is aten.roll.default and args[0].is_cpu and any(args[2:]):  # a `cat` of two slices
        return torch.empty_like(result, memory_format=_torch.suggest_memory_format(args[0]))
    if func in _ALWAYS_CONTIGUOUS and result[0] is not None:
        return result[0].new_empty(result[0].shape), *result[1:]
    if func in _GROUP_NORMS and result[0] is not None:
        x = args[_GROUP_NORMS[func]]
        layout = _torch.suggest_memory_format(x) if x.is_cpu else torch.contiguous_format
        return torch.empty_like(result[0], memory_format=layout), *result[1:]
    if func in _BATCH_NORMS and result[0] is not None and (x := args[_BATCH_NORMS[func]]).is_cpu:
        layout = torch.contiguous_format if x.is_contiguous() else _torch.suggest_memory_format(x)
        return torch.empty_like(result[0], memory_format=layout), *result[1:]
    return result
