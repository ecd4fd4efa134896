"""Splits batch normalisation, so that its statistics are taken once and the rest is elementwise."""

from __future__ import annotations

from dataclasses import replace

import torch

from autoremat.ir.build import Builder, new_value
from autoremat.ir.calls import Call, Ref, Value
from autoremat.ir.step import Step

aten = torch.ops.aten

_FORWARDS = aten.native_batch_norm.default, aten.cudnn_batch_norm.default


def with_statistics_apart(step: Step) -> Step:
    calls: list[Call] = []
    for call in step.calls:
        if call.func in _FORWARDS and call.args[5]:
            _split(call, Builder(calls, call))
        elif call.func is aten.cudnn_batch_norm_backward.default:
            calls.append(_native_backward(call))
        else:
            calls.append(call)
    return step.with_calls(calls)


def _native_backward(call: Call) -> Call:
    """It needs none of the reserve space that cuDNN's forward call would have filled."""
    x, gradient, *weight_and_statistics, epsilon, _reserve = call.args
    args = gradient, x, *weight_and_statistics, True, epsilon, (True, True, True)
    return replace(call, func=aten.native_batch_norm_backward.default, args=args)


def _split(call: Call, build: Builder) -> None:
    x, weight, bias, running_mean, running_variance, _, momentum, epsilon = call.args
    result, mean, inverse_deviation = call.outputs[:3]
    assert mean and inverse_deviation
    variance, shape = replace(mean), x.layout.shape
    dims = tuple(dim for dim in range(len(shape)) if dim != 1)
    wide = x
    if x.layout.dtype != mean.layout.dtype:
        assert result
        wide = build.call(
            aten._to_copy.default,
            new_value(result.layout._replace(dtype=mean.layout.dtype)),
            x,
            dtype=mean.layout.dtype,
        )

    def add(func: object, args: tuple[object, ...], *outputs: Value | None, **kwargs: int) -> None:
        build.calls.append(Call(func, args, kwargs, outputs, (), *build.labels))

    add(aten.var_mean.correction, (wide, dims), variance, mean, correction=0)
    statistics = Ref.whole(mean), Ref.whole(variance)
    padded = build.call(aten.add.Scalar, mean.layout, statistics[1], epsilon)
    build.call(aten.rsqrt.default, inverse_deviation, padded)
    if running_mean is not None:
        count, updated = x.layout.numel // shape[1], dict(call.writes)
        total = build.call(aten.mul.Scalar, mean.layout, statistics[1], count)
        unbiased = build.call(aten.div.Scalar, mean.layout, total, count - 1)
        for running, batch in ((running_mean, statistics[0]), (running_variance, unbiased)):
            build.write(aten.lerp_.Scalar, running, batch, momentum, after=updated[running.value])
    args = x, weight, bias, *statistics, momentum, epsilon
    add(aten._native_batch_norm_legit_no_training.default, args, result, None, None)
