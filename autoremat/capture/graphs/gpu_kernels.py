"""Makes a trace on the CPU pick the kernels that CUDA would, where that changes what is saved.

With dropout the CPU has no fused attention and saves every score, and its dropout saves a mask as
large as the input. Planned for a GPU from those kernels, BERT would seem three times its size.
CUDA's autocast, on the other hand, runs more operators in float32 than the CPU's.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoremat.compat._torch import FakeTensor, no_autocast, scoped_library

aten = torch.ops.aten

_IN_FLOAT32 = (
    aten.exp.default,
    aten.group_norm.default,
    aten.layer_norm.default,
    aten.log.default,
    aten.log_softmax.int,
    aten.pow.Tensor_Scalar,
    aten.rsqrt.default,
    aten.softmax.int,
    aten.softplus.default,
)

_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def gpu_kernels() -> Iterator[None]:
    """A context in which this thread picks CUDA's kernels. Other threads keep the CPU's."""
    owner = threading.get_ident()

    def choosing(op: Any, fused: Any) -> Any:
        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            result = fused(*args, **kwargs) if threading.get_ident() == owner else None
            return op.decompose(*args, **kwargs) if result is None else result

        return kernel

    def widening(op: Any) -> Any:
        def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            half = x.dtype in (torch.float16, torch.bfloat16) and threading.get_ident() == owner
            with no_autocast():
                return op(x.float() if half else x, *args, **kwargs)

        return kernel

    with _one_at_a_time, scoped_library("aten", "IMPL") as library:
        for op, fused in _FUSED.items():
            library.impl(op, choosing(op, fused), "AutogradCPU")
        for op in _IN_FLOAT32:
            library.impl(op, widening(op), "AutocastCPU")
        yield


def _dropout(x: Tensor, p: float, train: bool) -> Tensor | None:
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Attention by CUDA's fused kernels, for fake tensors. A real CPU tensor cannot use them."""
    if not isinstance(query, FakeTensor) or query.ndim != 4 or query.dtype == torch.float64:
        return None
    if mask is None and query.dtype != torch.float32 and query.shape[-1] == value.shape[-1]:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if query.shape[:2] != key.shape[:2]:
        return None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        mask = mask.expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]


_FUSED = {aten.dropout.default: _dropout, aten.scaled_dot_product_attention.default: _attention}
