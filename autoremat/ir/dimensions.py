"""Along which dimensions each operator can be split, written as in `einsum`.

A rule labels the dimensions of a call's tensor arguments, in order, and of its results. The work
splits along a label, and a result without that label is the sum of the parts. `None` marks a
dimension that must stay whole. A label splits only where its dimensions have the same size, or
size one, which broadcasts.

A scatter is the exception to the sum: each part goes into what the part before it left.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable

import torch

from autoremat.compat._torch import OpOverload, schema
from autoremat.ir.calls import Call, Ref
from autoremat.ir.operators import FOUR_BIT_PRODUCT, argument, is_random

aten = torch.ops.aten

Labels = tuple[Hashable, ...]
Rule = tuple[list[Labels], list[Labels]]
Labeller = Callable[[Call], Rule | None]

MEAN, SUM = 1, 2
"""ATen's codes for the reduction of a loss."""

SIZE_ARGUMENT = {
    aten.full.default: 0,
    aten.ones.default: 0,
    aten.zeros.default: 0,
    aten.select_backward.default: 1,
    aten.slice_backward.default: 1,
}
"""Where an operator is told the shape of its result."""

_SCATTERS = {
    form: in_place
    for pure, in_place in (
        (aten.index_add.default, aten.index_add_.default),
        (aten.index_put.default, aten.index_put_.default),
        (aten.scatter_add.default, aten.scatter_add_.default),
        (aten.scatter_reduce.two, aten.scatter_reduce_.two),
    )
    for form in (pure, in_place)
}


def rule(call: Call) -> Rule | None:
    """None for a call that cannot be split. A random one would draw other numbers in parts."""
    labeller = _labeller(call.func)
    if labeller is None or is_random(call) or any(old.external for old, _ in call.writes):
        return None
    return labeller(call)


def is_elementwise(call: Call) -> bool:
    return _labeller(call.func) is _elementwise


def follows_strides(call: Call) -> bool:
    """Whether the kernel is known to read operands of any layout.

    Others may take for contiguous what eager makes so, as a layer norm's backward does its means.
    """
    return _labeller(call.func) in (_elementwise, _reduction, _product, _concatenation)


def is_attention(call: Call) -> bool:
    return _labeller(call.func) is _attention


def scattering(call: Call) -> OpOverload | None:
    """For a call that scatters into its first argument, the operator that does so in place."""
    return _SCATTERS.get(call.func)


def _labeller(func: object) -> Labeller | None:
    return _operators_labeller(func) if isinstance(func, OpOverload) else None


@functools.cache
def _operators_labeller(func: OpOverload) -> Labeller | None:
    """An extension's tags are only its author's word, so they count for nothing."""
    if func.name() == FOUR_BIT_PRODUCT:
        return _quantized_product
    if func.namespace != "aten" or any(argument.is_out for argument in schema(func).arguments):
        return None
    if torch.Tag.pointwise in func.tags and torch.Tag.data_dependent_output not in func.tags:
        return _elementwise
    return _RULES.get(func.overloadpacket)


def _ranks(call: Call) -> tuple[list[int], list[int]]:
    results = [value for value in call.outputs if value is not None]
    return [len(x.layout.shape) for x in call.refs], [len(x.layout.shape) for x in results]


def _except(rank: int, whole: Collection[int]) -> Labels:
    whole = {dim % max(rank, 1) for dim in whole}
    return tuple(None if dim in whole else dim for dim in range(rank))


def _elementwise(call: Call, whole: Collection[int] = ()) -> Rule:
    operands, results = _ranks(call)
    labels = _except(max(operands + results), whole)
    return (
        [labels[len(labels) - rank :] for rank in operands],
        [labels[len(labels) - rank :] for rank in results],
    )


def _along_dim(call: Call) -> Rule:
    return _elementwise(call, [argument(call, "dim")])


def _short_dims(refs: Iterable[Ref]) -> list[int]:
    """An index does not broadcast: with one row, it touches the first row alone."""
    sizes = zip(*(ref.layout.shape for ref in refs), strict=False)
    return [dim for dim, each in enumerate(sizes) if 1 in each and len(set(each)) > 1]


def _indexed(call: Call) -> Rule:
    return _elementwise(call, [argument(call, "dim"), *_short_dims(call.refs)])


def _with_entries(labels: Labels, dim: int) -> Labels:
    """The labels of a tensor that has one slice along `dim` for each entry of an index."""
    return tuple("entry" if at == dim % len(labels) else label for at, label in enumerate(labels))


def _gather(call: Call) -> Rule:
    (table, index), (result,) = _indexed(call)
    dim = argument(call, "dim")
    return [table, _with_entries(index, dim)], [_with_entries(result, dim)]


def _scatter_add(call: Call) -> Rule:
    (table, *others), results = _indexed(call)
    dim, short = argument(call, "dim"), _short_dims(call.refs[1:])
    if all(others) and dim % len(others[0]) not in short and _can_go_on(call):
        others = [_with_entries(labels, dim) for labels in others]
    return [table, *others], results


def _can_go_on(scatter: Call) -> bool:
    """Whether a scatter can take up where another left off, which one for a mean cannot."""
    reduce = argument(scatter, "reduce")
    return reduce is None or (reduce != "mean" and argument(scatter, "include_self"))


def _by_vector(call: Call) -> Rule | None:
    """`index_select` and `index_add`."""
    (rank, index_rank, *source), results = _ranks(call)
    if not rank or index_rank != 1:
        return None
    table = _except(rank, [dim := argument(call, "dim")])
    slices = _with_entries(table, dim)
    if source:
        return [table, ("entry",), slices], [table] * len(results)
    return [table, ("entry",)], [slices]


def _by_tensors(call: Call) -> Rule | None:
    """`x[i, j]` and `x[i, j] += y`, where `i` and `j` are integers for neighbouring dimensions."""
    indices = {dim: x.layout for dim, x in enumerate(argument(call, "indices")) if x is not None}
    values = argument(call, "values")
    if not indices or max(indices) - min(indices) >= len(indices):
        return None
    if any(x.dtype not in (torch.int32, torch.int64) for x in indices.values()):
        return None
    (rank, *_), results = _ranks(call)
    table = _except(rank, indices)
    entries = tuple(("entry", dim) for dim in range(max(len(x.shape) for x in indices.values())))
    slices = (*table[: min(indices)], *entries, *table[max(indices) + 1 :])
    operands = [table, *(entries[len(entries) - len(x.shape) :] for x in indices.values())]
    if values is None:
        return operands, [slices]
    if not argument(call, "accumulate") or (spare := len(slices) - len(values.layout.shape)) < 0:
        return None
    return [*operands, slices[spare:]], [table] * len(results)


def _concatenation(call: Call) -> Rule | None:
    """`cat` ignores an empty vector, whatever the rank of the others."""
    return _along_dim(call) if len(set(_ranks(call)[0])) == 1 else None


def _elementwise_loss(call: Call) -> Rule | None:
    return None if argument(call, "reduction") == MEAN else _elementwise(call)


def _product(call: Call) -> Rule:
    operands, (rank,) = _ranks(call)
    batch: Labels = ("batch",) * (rank - 2)
    inner = "inner" if len(operands) == 2 else None  # or the bias would be added once a part
    result = (*batch, "row", "column")
    bias = [result[rank - bias_rank :] for bias_rank in operands[:-2]]
    return [*bias, (*batch, "row", inner), (*batch, inner, "column")], [result]


def _quantized_product(call: Call) -> Rule:
    """By rows of the first operand. The others are the packed weight, its scales and the bias."""
    (rank, *others), _ = _ranks(call)
    rows = _except(rank, [-1])
    return [rows, *((None,) * other for other in others)], [rows]


def _reduction(call: Call) -> Rule:
    (rank,), results = _ranks(call)
    dim = argument(call, "dim")
    reduced = [dim] if isinstance(dim, int) else dim or range(rank)
    kept = _except(rank, reduced)
    result = kept if argument(call, "keepdim") else tuple(x for x in kept if x is not None)
    additive = call.func.overloadpacket is aten.sum
    return [_except(rank, ()) if additive else kept], [result] * len(results)


def _layer_norm(call: Call) -> Rule:
    operands, results = _ranks(call)
    normalized = len(argument(call, "normalized_shape"))
    labels = _except(operands[0], range(-normalized, 0))
    return (
        [labels[len(labels) - rank :] for rank in operands],
        [labels[len(labels) - rank :] for rank in results],
    )


def _batch_first(rank: int, batched: bool) -> Labels:
    return tuple("batch" if batched and dim == 0 else None for dim in range(rank))


def _nll_loss(call: Call) -> Rule | None:
    forward = call.func.overloadpacket in (aten.nll_loss_forward, aten.nll_loss2d_forward)
    if (forward and argument(call, "reduction") == MEAN) or len(
        argument(call, "self").layout.shape
    ) < 2:
        return None
    operands, results = _ranks(call)
    weight = argument(call, "weight")
    scores = _except(len(argument(call, "self").layout.shape), [1])
    by_rank = {len(scores): scores, len(scores) - 1: (scores[0], *scores[2:]), 0: ()}
    ranked = zip(call.refs, operands, strict=True)
    labels = [(None,) if ref is weight else by_rank[rank] for ref, rank in ranked]
    return labels, [by_rank[rank] for rank in results]


def _convolution(call: Call) -> Rule:
    operands, results = _ranks(call)
    weights = argument(call, "weight"), argument(call, "bias")
    batched = [all(ref is not weight for weight in weights) for ref in call.refs]
    made = [position == 0 for position, value in enumerate(call.outputs) if value is not None]
    return list(map(_batch_first, operands, batched)), list(map(_batch_first, results, made))


def _attention(call: Call) -> Rule:
    """By sample. What has under three dimensions is a mask that all samples share, or a seed."""
    operands, results = ([_batch_first(n, n > 2) for n in ranks] for ranks in _ranks(call))
    return operands, results


def _embedding(call: Call) -> Rule:
    tokens = tuple(range(len(argument(call, "indices").layout.shape)))
    return [(None, None), tokens], [(*tokens, None)]


def _embedding_backward(call: Call) -> Rule | None:
    (table, tokens), (vectors,) = _embedding(call)
    return None if argument(call, "scale_grad_by_freq") else ([vectors, tokens], [table])


def _select_backward(call: Call) -> Rule:
    labels = _except(len(call.makes[0].layout.shape), [argument(call, "dim")])
    return [tuple(label for label in labels if label is not None)], [labels]


def _table(*rows: tuple[Labeller, str]) -> dict[object, Labeller]:
    return {getattr(aten, name): labeller for labeller, names in rows for name in names.split()}


_RULES = _table(
    (_elementwise, "_to_copy clone copy_ empty_strided fill_ full masked_fill_ ones zero_ zeros"),
    (_elementwise, "elu_backward gelu gelu_backward hardsigmoid_backward hardswish"),
    (_elementwise, "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward"),
    (
        _elementwise,
        "native_dropout_backward softplus_backward _prelu_kernel _prelu_kernel_backward",
    ),
    (_elementwise_loss, "binary_cross_entropy_with_logits huber_loss huber_loss_backward"),
    (_elementwise_loss, "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward"),
    (_along_dim, "_softmax _softmax_backward_data _safe_softmax"),
    (_along_dim, "_log_softmax _log_softmax_backward_data cumsum slice_backward sort topk"),
    (_concatenation, "cat"),
    (_indexed, "scatter scatter_"),
    (_gather, "gather"),
    (_scatter_add, "scatter_add scatter_add_ scatter_reduce scatter_reduce_"),
    (_by_vector, "index_add index_add_ index_select"),
    (_by_tensors, "index index_put index_put_"),
    (_select_backward, "select_backward"),
    (_embedding, "embedding"),
    (_embedding_backward, "embedding_dense_backward"),
    (_product, "mm addmm bmm baddbmm"),
    (_reduction, "all amax amin any argmax argmin linalg_vector_norm logsumexp max mean min"),
    (_reduction, "std sum var var_mean"),
    (_layer_norm, "native_layer_norm native_layer_norm_backward"),
    (_nll_loss, "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"),
    (_convolution, "convolution convolution_backward"),
    *(
        (_attention, f"_scaled_dot_product_{kernel} _scaled_dot_product_{kernel}_backward")
        for kernel in (
            *("flash_attention", "flash_attention_for_cpu"),
            *("efficient_attention", "cudnn_attention"),
        )
    ),
)
