"""Writes means as sums over counts, since only a sum can be added up chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.capture.ir import Call, Layout, Ref, Value
from autoremat.capture.step import Step
from autoremat.rewrite.build import Builder
from autoremat.rewrite.dimensions import MEAN, SUM

aten = torch.ops.aten

_LIKELIHOODS = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default


def with_sums_for_means(step: Step, is_wide: Callable[[Value], bool]) -> Step:
    """Means in float16 stay as they are, because their sums could overflow."""
    calls: list[Call] = []
    for call in step.calls:
        summable = call.func in (*_LIKELIHOODS, aten.mean.default) and is_wide(call.reads[0])
        if not summable or call.makes[0].layout.dtype == torch.float16:
            calls.append(call)
        elif call.func in _LIKELIHOODS:
            _likelihood(call, Builder(calls, call))
        else:
            build, (mean,) = Builder(calls, call), call.makes
            total = build.call(aten.sum.default, mean.layout, *call.args, **call.kwargs)
            build.call(aten.div.Scalar, mean, total, call.args[0].layout.numel)
    return step.with_calls(calls)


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
