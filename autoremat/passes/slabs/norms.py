"""Spells batch, instance and group norms as sums and elementwise calls, which can be cut.

The forward pass takes the mean in one pass and the variance in a second. These statistics are
small, so a plan keeps them, and any slab of the result follows from the same slab of the input.
The backward pass takes two sums, and is then elementwise too. PyTorch runs an instance norm as a
batch norm of one sample.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autoremat.ir.build import Builder, fills
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Size, Value
from autoremat.ir.operators import argument
from autoremat.ir.step import Step
from autoremat.passes.slabs.windows import dense, order_of

aten = torch.ops.aten

_BACKWARDS = {
    aten.native_batch_norm.default: {aten.native_batch_norm_backward.default},
    aten.cudnn_batch_norm.default: {
        aten.cudnn_batch_norm_backward.default,
        aten.native_batch_norm_backward.default,
    },
    aten.native_group_norm.default: {aten.native_group_norm_backward.default},
}


def with_norms_opened(step: Step, is_wide: Callable[[Value], bool], evaluate: Evaluate) -> Step:
    readers: dict[Value, list[Call]] = defaultdict(list)
    for call in step.calls:
        for value in call.reads:
            readers[value].append(call)
    calls: list[Call] = []
    opened: dict[Call, _Norm] = {}
    results = set(step.results)
    for call in step.calls:
        if call in opened:
            opened[call].backward(call, Builder(calls, call))
        elif call.func in _BACKWARDS and is_wide(call.refs[0].value):
            saved = [value for value in call.outputs[1:] if value is not None]
            backwards = {reader for value in saved for reader in readers[value]}
            if results.isdisjoint(saved) and _can_open(call, backwards):
                norm = _Norm(call, Builder(calls, call), evaluate)
                opened |= dict.fromkeys(backwards, norm)
            else:
                calls.append(call)
        else:
            calls.append(call)
    return step.with_calls(calls)


def _can_open(call: Call, backwards: set[Call]) -> bool:
    """Elementwise calls lay out their results like the input, so the norm's must be like it too."""
    x = call.refs[0].layout
    if len(x.shape) < 3 or not x.dtype.is_floating_point:
        return False
    if any(each.func not in _BACKWARDS[call.func] for each in backwards):
        return False
    running = {argument(call, name) for name in ("running_mean", "running_var")} - {None}
    if len({ref.value for ref in running}) != len(running) or len(running) == 1:
        return False
    results = filter(None, (each.outputs[0] for each in (call, *backwards)))
    return all(fills(Ref.whole(v)) and v.layout.agrees_with(x.strides) for v in results)


class _Norm:
    """Writes the forward calls, and keeps what the backward calls need of them.

    A statistic has a value for each channel, and for each sample too in a group norm.
    """

    def __init__(self, call: Call, build: Builder, evaluate: Evaluate) -> None:
        x, self._build = call.refs[0], build
        samples, channels, *sides = x.layout.shape
        self._groups = argument(call, "group")
        self._dims = (*(() if self._groups else (0,)), *range(2, len(x.layout.shape)))
        self._count = math.prod(sides) * (channels // self._groups if self._groups else samples)
        precise = x.layout._replace(dtype=torch.promote_types(x.layout.dtype, torch.float32))
        self._wide = dense(x.layout.shape, order_of(x.layout, evaluate), precise)
        shape = samples if self._groups else 1, channels, *(1 for _ in sides)
        self._small = Layout.contiguous(shape, precise)
        self._from_batch = bool(self._groups or argument(call, "training"))

        running = argument(call, "running_mean"), argument(call, "running_var")
        mean = self._mean(self._sum(x)) if self._from_batch else self._per_channel(running[0])
        self._centered = self._large(aten.sub.Tensor, x, mean)
        if self._from_batch:
            squares = self._large(aten.mul.Tensor, self._centered, self._centered)
            variance = self._mean(self._sum(squares))
        else:
            variance = self._per_channel(running[1])
        epsilon = argument(call, "epsilon" if call.func is aten.cudnn_batch_norm.default else "eps")
        self._inverse = self._little(
            aten.rsqrt.default, self._little(aten.add.Scalar, variance, epsilon)
        )
        weight, bias = argument(call, "weight"), argument(call, "bias")
        self._weight = weight and self._per_channel(weight)
        self._scale = self._weighted(self._inverse)
        steps = [(aten.mul.Tensor, self._scale)]
        if bias is not None:
            steps.append((aten.add.Tensor, self._per_channel(bias)))
        self._finish(call, self._centered, steps)
        if call.writes:
            self._update(call, running, mean, variance)

    def backward(self, call: Call, build: Builder) -> None:
        self._build = build
        gradient = call.args[call.func is aten.cudnn_batch_norm_backward.default]
        total = self._sum(gradient)
        product = self._sum(self._large(aten.mul.Tensor, self._centered, gradient))
        projection = self._little(aten.mul.Tensor, product, self._inverse)
        for result, sums in zip(call.outputs[1:], (projection, total), strict=True):
            if result is not None:
                self._parameter_gradient(result, sums)
        if call.outputs[0] is None:
            return
        if not self._from_batch:
            self._finish(call, self._like_input(gradient), [(aten.mul.Tensor, self._scale)])
            return
        # With x^ the normalized input and h = weight * gradient, the input's gradient is
        # (h - mean(h) - x^ * mean(h * x^)) / deviation.
        minus = self._little(aten.neg.default, self._inverse)
        shift = self._little(aten.mul.Tensor, self._mean(self._weighted(total)), minus)
        slope = self._little(aten.mul.Tensor, self._mean(self._weighted(projection)), minus)
        slope = self._little(aten.mul.Tensor, slope, self._inverse)
        steps = (aten.mul.Tensor, slope), (aten.add.Tensor, shift)
        self._finish(call, self._centered, [*steps, (aten.addcmul.default, gradient, self._scale)])

    def _finish(self, call: Call, x: Ref, steps: list[Any]) -> None:
        """Makes the call's first result from `x`, by these operators and further operands."""
        result = call.outputs[0]
        assert result is not None
        *earlier, (last, *operands) = steps
        for func, *others in earlier:
            x = self._large(func, x, *others)
        if result.layout.dtype == self._wide.dtype:
            self._build.call(last, result, x, *operands)
        else:
            self._build.cast(self._large(last, x, *operands), result.layout.dtype, result)

    def _update(self, call: Call, running: tuple[Ref, Ref], mean: Ref, variance: Ref) -> None:
        """The running statistics, which recomputing the result leaves alone."""
        total = self._little(aten.mul.Scalar, variance, self._count)
        unbiased = self._little(aten.div.Scalar, total, self._count - 1)
        momentum, updated = call.args[6], dict(call.writes)
        for old, new in zip(running, (mean, unbiased), strict=True):
            flat = Ref(new.value, Layout.contiguous(old.layout.shape, new.layout))
            if flat.layout.dtype != old.layout.dtype:
                flat = self._build.cast(flat, old.layout.dtype)
            self._build.write(aten.lerp_.Scalar, old, flat, momentum, after=updated[old.value])

    def _parameter_gradient(self, result: Value, sums: Ref) -> None:
        rows = Ref(sums.value, Layout.contiguous(self._small.shape[:2], sums.layout))
        dtype = result.layout.dtype
        self._build.call(aten.sum.dim_IntList, result, rows, (0,), dtype=dtype)

    def _like_input(self, x: Ref) -> Ref:
        """`x`, or a copy of it, laid out as the norm's input is."""
        if self._wide.agrees_with(x.layout.strides):
            return x
        empty = self._build.empty(self._wide._replace(dtype=x.layout.dtype))
        return self._build.write(aten.copy_.default, empty, x)

    def _large(self, func: Any, *args: Any) -> Ref:
        return self._build.call(func, self._wide, *args)

    def _little(self, func: Any, *args: Any) -> Ref:
        return self._build.call(func, self._small, *args)

    def _weighted(self, x: Ref) -> Ref:
        return self._little(aten.mul.Tensor, x, self._weight) if self._weight else x

    def _per_channel(self, vector: Ref) -> Ref:
        """A parameter or a buffer, in the shape and the type of a statistic."""
        shape: tuple[Size, ...] = self._small.shape
        strides = 0, vector.layout.strides[0], *(0 for _ in shape[2:])
        spread = Ref(vector.value, vector.layout._replace(shape=shape, strides=strides))
        return self._build.write(aten.copy_.default, self._build.empty(self._small), spread)

    def _sum(self, x: Ref) -> Ref:
        if x.layout.dtype != self._wide.dtype:  # a slab at a time, where `sum` would copy it all
            x = self._build.cast(self._like_input(x), self._wide.dtype)
        return self._little(aten.sum.dim_IntList, x, self._dims, True)

    def _mean(self, sums: Ref) -> Ref:
        """For each channel, the mean over its group."""
        if self._groups:
            samples, channels = self._small.shape[:2]
            grouped = Layout.contiguous(
                (samples, self._groups, channels // self._groups), sums.layout
            )
            pooled = Layout.contiguous((samples, self._groups, 1), grouped)
            total = self._build.call(
                aten.sum.dim_IntList, pooled, Ref(sums.value, grouped), (2,), True
            )
            spread = Ref(total.value, grouped._replace(strides=(self._groups, 1, 0)))
            sums = Ref(self._build.copy(spread).value, self._small)
        return self._little(aten.div.Scalar, sums, self._count)
