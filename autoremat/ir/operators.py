"""The table of operator rules: what autoremat knows of an operator beyond its schema.

Graphs and the tape both ask `traits_of`, so they agree on what an operator reads, writes and draws.
To teach the package about an operator, add its whole name to one of the sets below. How an operator
splits into chunks is in `dimensions`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat.compat._torch import OpOverload, has_effects, is_composite, schema
from autoremat.ir.calls import Call, leaves

aten = torch.ops.aten


def _named(*lines: str) -> frozenset[Any]:
    """ATen operators with all their overloads, except those that this version of PyTorch lacks."""
    names = (name for line in lines for name in line.split())
    return frozenset(getattr(aten, name) for name in names if hasattr(aten, name))


# In training mode these update the running statistics, which their schemas do not declare. Their
# results do not depend on the statistics, so a recomputation leaves them out.
_BATCH_NORMS = {
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
}
_STATISTICS, _TRAINING = slice(3, 5), 5

# Declared as in-place, but they change a tensor's layout and leave its storage alone.
_RELAYOUTS = _named("as_strided_ detach_ squeeze_ t_ transpose_ unsqueeze_")

# Views that their schemas do not declare, so that autograd does not track them.
_UNSAFE_VIEWS = _named("_unsafe_view unsafe_split unsafe_split_with_sizes")

# `set_` only points a tensor at another storage, as cuDNN does for an RNN's flat weights.
_NO_DATA = _named("record_stream set_")
_NO_DATA_NAMESPACES = {"prim", "profiler"}

# Collectives write to their arguments without saying so, and may do it after they return.
_COLLECTIVE_NAMESPACES = {
    "c10d", "_c10d_functional", "_c10d_functional_autograd", "symm_mem", "_dtensor",
}  # fmt: skip

ALLOCATES_LIKE: dict[Any, int | str | None] = {
    aten.empty_like.default: None,
    aten.new_empty.default: None,
    aten.new_empty_strided.default: None,
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
    aten.full_like.default: "fill_value",
    aten.new_full.default: "fill_value",
}
"""What each fills its result with: nothing, a number, or the argument of that name."""
_DRAWS_LIKE = {aten.rand_like.default, aten.randn_like.default}

# These draw their dropout from a buffer of the library's own, which no generator restores.
_LIBRARY_RNNS = {aten._cudnn_rnn.default, aten.miopen_rnn.default}

FUSED_RNNS = {aten.mkldnn_rnn_layer.default, *_LIBRARY_RNNS}
"""These pass their backward a buffer whose size the fake kernels do not know."""

WRONGLY_FAKED = _named("_unique")
"""Their results are sized by data, though torch 2.11 neither tags nor fakes them so."""

FOUR_BIT_PRODUCT = "bitsandbytes::gemm_4bit"

# Extensions that are known to draw no random numbers, by name since they may not be installed.
_DRAW_NOTHING = {
    FOUR_BIT_PRODUCT,
    "bitsandbytes::dequantize_4bit",
    "bitsandbytes::dequantize_blockwise",
}

ATTENTION = _named(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps",
    "_scaled_dot_product_fused_attention_overrideable_backward _native_multi_head_attention",
    "_flash_attention_forward _flash_attention_backward _cudnn_attention_forward",
    "_cudnn_attention_backward _efficient_attention_forward _efficient_attention_backward",
)
"""Fused attention. On CUDA it also returns sequence lengths, which follow from the sizes."""

CONVOLUTIONS = _named(
    "convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_transpose",
    "cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution mkldnn_convolution",
    "miopen_convolution_transpose miopen_depthwise_convolution",
)

NLL_LOSSES = _named("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")

# These pick an algorithm by size, so their workspace must be measured at each size.
_PICK_BY_SIZE = ATTENTION | CONVOLUTIONS | _named(
    "mm bmm addmm addmm_ addbmm addbmm_ baddbmm baddbmm_ _addmm_activation _int_mm _grouped_mm",
    "_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _weight_int8pack_mm",
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu _cslt_sparse_mm",
    "_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward",
    "mkldnn_rnn_layer mkldnn_rnn_layer_backward _fft_c2c _fft_c2r _fft_r2c sort searchsorted topk",
    "_linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd",
    "linalg_cholesky_ex linalg_eig linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex",
    "linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_pinv",
    "linalg_matrix_exp linalg_qr linalg_solve_triangular linalg_vector_norm",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Traits:
    """What holds for every call of one operator."""

    extension: bool
    """Comes from outside ATen. It declares little, and its tags are only its author's word."""
    view: bool
    """Only gives another window on its argument's storage."""
    silent: bool
    """Touches no data: a view, or a question about a tensor's metadata."""
    decomposed: bool
    """Is declared as a view but may copy, so the operators behind it are what counts."""
    writes: bool
    writes_first: bool
    """Writes to its first argument, which is one tensor, and to no other."""
    like: bool
    """Reads only the layout of its first argument, which need not be kept alive for it."""
    pointwise: bool
    collective: bool
    effects: bool
    """Does more than compute its results, so it never runs a second time."""
    sized_by_data: bool
    """Its result's size depends on data. It is not run again, as that might give another size."""
    may_draw: bool
    """May use a random generator, as any extension may."""
    picks_by_size: bool
    """May need a workspace at one size and none at another."""
    grows_with_size: bool
    """Is taken to need no more memory at smaller sizes, which is not so of a convolution."""


@functools.cache
def traits_of(func: OpOverload) -> Traits:
    tags, packet, extension = func.tags, func.overloadpacket, func.namespace != "aten"
    view = func.is_view or packet in _RELAYOUTS or packet in _UNSAFE_VIEWS
    fresh = packet is aten.lift_fresh  # `torch.tensor(...)`: a view of something that is new
    silent = (view and not fresh) or func.namespace in _NO_DATA_NAMESPACES or packet in _NO_DATA
    collective = func.namespace in _COLLECTIVE_NAMESPACES
    seeded = torch.Tag.nondeterministic_seeded in tags or func in _LIBRARY_RNNS
    return Traits(
        extension=extension,
        view=view,
        silent=silent,
        decomposed=view and not fresh and is_composite(func),
        writes=collective or func in _BATCH_NORMS or bool(_declared_writes(func)),
        writes_first=not extension
        and _declared_writes(func) == ((0, "self"),)
        and _takes_one(func),
        like=func in ALLOCATES_LIKE or func in _DRAWS_LIKE,
        pointwise=not extension and torch.Tag.pointwise in tags,
        collective=collective,
        effects=collective or fresh or has_effects(func),
        # Indexing is tagged too, for its masks, but it is too common to leave out.
        sized_by_data=packet in WRONGLY_FAKED
        or (torch.Tag.dynamic_output_shape in tags and packet is not aten.index),
        may_draw=(seeded or extension) and not silent and func.name() not in _DRAW_NOTHING,
        picks_by_size=extension or packet in _PICK_BY_SIZE,
        grows_with_size=packet is aten.sort or packet not in _PICK_BY_SIZE,
    )


def traits_behind(target: Any) -> list[Traits]:
    """The traits of each overload that a torch function or a method's name may stand for."""
    if isinstance(target, OpOverload):
        return [traits_of(target)]
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    packet = target if hasattr(target, "overloads") else getattr(aten, name, None)
    overloads = (getattr(packet, each) for each in getattr(packet, "overloads", list)())
    return list(map(traits_of, overloads))


@functools.cache
def _declared_writes(func: OpOverload) -> tuple[tuple[int, str], ...]:
    if func.overloadpacket in _RELAYOUTS:
        return ()
    arguments = enumerate(schema(func).arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


def _takes_one(func: OpOverload) -> bool:
    return isinstance(schema(func).arguments[0].type, torch.TensorType)


def written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensor arguments that a call writes to."""
    if func in _BATCH_NORMS:
        targets = list(args[_STATISTICS]) if args[_TRAINING] else []
    else:
        declared = _declared_writes(func)
        targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in declared]
    return [target for target in leaves(targets) if target is not None]


def argument(call: Call, name: str) -> Any:
    """The argument called `name`, given or default, or None if the operator has none."""
    for position, declared in enumerate(schema(call.func).arguments):
        if declared.name == name:
            given = position < len(call.args)
            return call.args[position] if given else call.kwargs.get(name, declared.default_value)
    return None


def by_name(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, each under its name in the operator's schema."""
    names = (declared.name for declared in schema(func).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def is_random(call: Call) -> bool:
    """Whether a call may draw from a generator. Attention does so only for its dropout."""
    if not isinstance(call.func, OpOverload) or not (traits := traits_of(call.func)).may_draw:
        return False
    return traits.extension or argument(call, "dropout_p") != 0


def draws_for_good(call: Call) -> bool:
    """Whether a call draws random numbers that no generator's state can reproduce."""
    return call.func in _LIBRARY_RNNS and all(argument(call, x) for x in ("dropout", "train"))


def replayed(call: Call) -> Call | None:
    """What to run to get this call's results again, or None if that would repeat a side effect."""
    if not any(before.external for before, _ in call.writes):
        return call
    if call.func not in _BATCH_NORMS:
        return None
    args = list(call.args)
    args[_STATISTICS] = None, None
    return Call(
        call.func, tuple(args), call.kwargs, call.outputs, (), True, call.module, call.source
    )


def without_running_statistics(func: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with None for running statistics that a batch norm's backward ignores."""
    is_training = func is aten.native_batch_norm_backward.default and args[7]
    if is_training or func is aten.cudnn_batch_norm_backward.default:
        return (*args[:3], None, None, *args[5:])
    return args
