"""Which calls gain from being fused."""

from __future__ import annotations

import torch

from autoremat.compat._torch import OpOverload
from autoremat.ir.calls import Call
from autoremat.passes.tidy import has_effect

aten = torch.ops.aten


def _named(*names: str) -> set[object]:
    return {getattr(aten, name) for line in names for name in line.split()}


# Elementwise too, though PyTorch does not tag them so.
_ELEMENTWISE = _named(
    "_to_copy clone copy_ empty_strided fill_ zero_ masked_fill_ native_dropout_backward",
    "gelu gelu_backward hardsigmoid_backward hardswish hardswish_ hardswish_backward",
    "hardtanh_backward leaky_relu_backward _native_batch_norm_legit_no_training",
    "native_batch_norm cudnn_batch_norm",  # frozen ones: the others have been split by now
)
_OTHERS = _named(
    "cat stack constant_pad_nd slice_backward select_backward",
    "sum mean amax var_mean logsumexp linalg_vector_norm",
    "_softmax _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data",
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward",
    "native_batch_norm_backward",
)


def is_elementwise(call: Call) -> bool:
    return _is_pure(call) and (
        torch.Tag.pointwise in call.func.tags or call.func.overloadpacket in _ELEMENTWISE
    )


def is_fusible(call: Call) -> bool:
    listed = _is_pure(call) and call.func.overloadpacket in _OTHERS
    return listed or is_elementwise(call) or gains_alone(call)


def gains_alone(call: Call) -> bool:
    """Whether Inductor's kernel beats CUDA's own, even with nothing to fuse it with."""
    if not _is_pure(call) or (result := call.makes[0].layout).device.type != "cuda":
        return False
    if call.func is aten.embedding_dense_backward.default:
        # CUDA's sorts the indices, in a dozen launches. Inductor's adds up in float32.
        return result.dtype == torch.float32
    # For the gradient of a bias, CUDA's can take several times its input as workspace.
    return call.func is aten.sum.dim_IntList and not call.forward


def _is_pure(call: Call) -> bool:
    """A fused kernel makes new storages, which would turn a write to a slice into a whole copy."""
    if not isinstance(call.func, OpOverload) or call.func.namespace != "aten" or has_effect(call):
        return False
    return all(
        call.refs[0].value is before and call.refs[0].layout.numel == before.layout.numel
        for before, _ in call.writes
    )
