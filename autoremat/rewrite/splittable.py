"""Respells the wide calls that can be split into chunks only in another form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.capture.ir import Call, Layout, Ref
from autoremat.capture.step import Step
from autoremat.rewrite.build import Builder
from autoremat.rewrite.dimensions import MEAN, SUM

aten = torch.ops.aten


def splittable(step: Step, is_wide: Callable[[Layout], bool]) -> Step:
    calls: list[Call] = []
    for call in step.calls:
        respell = _RESPELLINGS.get(call.func)
        wide = respell and is_wide(call.refs[0].layout)
        if respell and wide and call.makes[0].layout.dtype != torch.float16:  # sums would overflow
            respell(call, Builder(calls, call))
        else:
            calls.append(call)
    return step.with_calls(calls)


def _mean(call: Call, build: Builder) -> None:
    """Only a sum can be added up chunk by chunk."""
    (mean,) = call.makes
    total = build.call(aten.sum.default, mean.layout, *call.args, **call.kwargs)
    build.call(aten.div.Scalar, mean, total, call.args[0].layout.numel)


def _embedding_gradient(call: Call, build: Builder) -> None:
    """The kernel copies a broadcast gradient in full. Out in the open, that copy can be split."""
    gradient, *rest = call.args
    if 0 in gradient.layout.strides:
        dense = Layout.contiguous(gradient.layout.shape, gradient.layout)
        gradient = build.write(aten.copy_.default, build.empty(dense), gradient)
    build.calls.append(replace(call, args=(gradient, *rest)))


def _likelihood(call: Call, build: Builder) -> None:
    """The count, which the backward pass reads, comes from the labels and needs no logits."""
    logits, target, weight, reduction, ignored = call.args
    loss, count = call.makes
    labels = Layout.contiguous(target.layout.shape, target.layout)
    counted = build.call(aten.ne.Scalar, labels._replace(dtype=torch.bool), target, ignored)
    if weight is not None:
        weights = labels._replace(dtype=weight.layout.dtype)
        valid = build.call(aten.mul.Tensor, labels, target, counted)
        picked = build.call(aten.index.Tensor, weights, weight, (valid,))
        counted = build.call(aten.mul.Tensor, weights, picked, counted)
    build.call(aten.sum.default, count, counted, dtype=count.layout.dtype)
    if reduction != MEAN:
        build.calls.append(replace(call, outputs=(loss, replace(count))))
        return
    total, args = replace(loss), (logits, target, weight, SUM, ignored)
    build.calls.append(replace(call, args=args, outputs=(total, replace(count))))
    build.call(aten.div.Tensor, loss, Ref.whole(total), Ref.whole(count))


_RESPELLINGS = {
    aten.embedding_dense_backward.default: _embedding_gradient,
    aten.mean.default: _mean,
    aten.nll_loss_forward.default: _likelihood,
    aten.nll_loss2d_forward.default: _likelihood,
}
