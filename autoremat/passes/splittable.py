"""Replaces the wide calls that cannot be split into chunks with equivalent ones that can."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.compat._torch import schema
from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Layout, Ref
from autoremat.ir.dimensions import MEAN, SUM
from autoremat.ir.operators import argument
from autoremat.ir.step import Step

aten = torch.ops.aten

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -torch.inf, "amin": torch.inf}


def splittable(step: Step, is_wide: Callable[[Layout], bool]) -> Step:
    calls: list[Call] = []
    for call in step.calls:
        respell = _RESPELLINGS.get(call.func)
        wide = respell and any(is_wide(ref.layout) for ref in call.refs)
        if respell and wide and call.makes[0].layout.dtype != torch.float16:  # sums would overflow
            respell(call, Builder(calls, call))
        else:
            calls.append(call)
    return step.with_calls(calls)


def _mean(call: Call, build: Builder) -> None:
    """A mean as a sum and a division, since only a sum can be added up chunk by chunk."""
    (mean,) = call.makes
    total = build.call(aten.sum.default, mean.layout, *call.args, **call.kwargs)
    build.call(aten.div.Scalar, mean, total, call.args[0].layout.numel)


def _mean_loss(call: Call, build: Builder) -> None:
    scores, target = call.args[:2]
    if argument(call, "reduction") != MEAN or scores.layout.shape != target.layout.shape:
        build.calls.append(call)
        return
    (mean,) = call.makes
    total = replace(mean)
    build.calls.append(replace(_summing(call), outputs=(total,)))
    build.call(aten.div.Scalar, mean, Ref.whole(total), scores.layout.numel)


def _mean_loss_gradient(call: Call, build: Builder) -> None:
    gradient, scores, *rest = call.args
    if argument(call, "reduction") != MEAN or gradient.layout.shape != ():
        build.calls.append(call)
        return
    scalar = Layout.contiguous((), gradient.layout)
    share = build.call(aten.div.Scalar, scalar, gradient, scores.layout.numel)
    build.calls.append(_summing(replace(call, args=(share, scores, *rest))))


def _summing(call: Call) -> Call:
    names = (declared.name for declared in schema(call.func).arguments)
    args = tuple(SUM if name == "reduction" else argument(call, name) for name in names)
    return replace(call, args=args, kwargs={})


def _embedding_gradient(call: Call, build: Builder) -> None:
    """Copy a broadcast gradient first. The kernel would copy it whole, and this copy is split."""
    gradient, *rest = call.args
    if 0 in gradient.layout.strides:
        gradient = build.copy(gradient)
    build.calls.append(replace(call, args=(gradient, *rest)))


def _likelihood(call: Call, build: Builder) -> None:
    """`nll_loss` as a sum, divided by a count that comes from the labels alone.

    The backward pass reads that count, and so need not wait for all chunks of the logits.
    """
    logits, target, weight, reduction, ignored = call.args
    loss, count = call.makes
    if target.layout.dtype != torch.int64:  # bytes would index as a mask
        build.calls.append(call)
        return
    labels = Layout.contiguous(target.layout.shape, target.layout)
    if not labels.agrees_with(target.layout.strides):
        target = build.copy(target)
    mask = labels._replace(dtype=torch.bool)
    if weight is None:
        counted = build.call(aten.ne.Scalar, mask, target, ignored)
    else:
        skipped = build.call(aten.eq.Scalar, mask, target, ignored)
        valid = build.call(aten.masked_fill.Scalar, labels, target, skipped, 0)
        weights = labels._replace(dtype=weight.layout.dtype)
        picked = build.call(aten.index.Tensor, weights, weight, (valid,))
        counted = build.call(aten.masked_fill.Scalar, weights, picked, skipped, 0)
    build.call(aten.sum.default, count, counted, dtype=count.layout.dtype)
    if reduction != MEAN:
        build.calls.append(replace(call, outputs=(loss, replace(count))))
        return
    total, args = replace(loss), (logits, target, weight, SUM, ignored)
    build.calls.append(replace(call, args=args, outputs=(total, replace(count))))
    build.call(aten.div.Tensor, loss, Ref.whole(total), Ref.whole(count))


def _scatter_reduce(call: Call, build: Builder) -> None:
    """As a scatter with `include_self=True`, so that each chunk can go on from the one before."""
    target, dim, index, source, reduce = call.args
    include_self, (result,) = argument(call, "include_self"), call.makes
    if (include_self and reduce != "mean") or not target.layout.dtype.is_floating_point:
        build.calls.append(call)
        return
    if not call.writes:
        target = build.write(aten.copy_.default, build.empty(result.layout), target)
    if not include_self:
        target = build.write(aten.scatter_.value, target, dim, index, _IDENTITIES[reduce])
    if reduce != "mean":
        build.write(aten.scatter_reduce_.two, target, dim, index, source, reduce, after=result)
        return
    total = build.write(aten.scatter_add_.default, target, dim, index, source)
    one = build.full(Layout.contiguous((), total.layout), 1)
    shape = index.layout.shape
    ones = Ref(one.value, one.layout._replace(shape=shape, strides=(0,) * len(shape)))
    counts = build.full(Layout.contiguous(total.layout.shape, total.layout), int(include_self))
    counts = build.write(aten.scatter_add_.default, counts, dim, index, ones)
    counts = build.write(aten.clamp_min_.default, counts, 1)
    build.write(aten.div_.Tensor, total, counts, after=result)


_RESPELLINGS = {
    aten.embedding_dense_backward.default: _embedding_gradient,
    aten.mean.default: _mean,
    aten.binary_cross_entropy_with_logits.default: _mean_loss,
    aten.huber_loss.default: _mean_loss,
    aten.mse_loss.default: _mean_loss,
    aten.smooth_l1_loss.default: _mean_loss,
    aten.huber_loss_backward.default: _mean_loss_gradient,
    aten.mse_loss_backward.default: _mean_loss_gradient,
    aten.smooth_l1_loss_backward.default: _mean_loss_gradient,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.scatter_reduce_.two: _scatter_reduce,
    aten.nll_loss_forward.default: _likelihood,
    aten.nll_loss2d_forward.default: _likelihood,
}
