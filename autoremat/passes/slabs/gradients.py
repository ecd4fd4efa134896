"""Takes a convolution's backward call apart, so that each gradient can be cut on its own.

The input's gradient is a convolution, transposed if the forward one is not. Where the input is a
concatenation, each piece of that gradient is made apart, from its own channels of the weight. The
weight's gradient is always spelled as that of a plain convolution, and the bias's is a sum.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value, map_operands
from autoremat.ir.step import Step
from autoremat.passes.slabs.windows import dense, narrow, order_of

aten = torch.ops.aten


def with_gradients_apart(step: Step, wanted: Callable[[Call], bool], evaluate: Evaluate) -> Step:
    views: dict[Value, dict[Layout, None]] = defaultdict(dict)
    for call in step.calls:
        for ref in call.refs:
            views[ref.value][ref.layout] = None
    for value in (*step.results, *(old for call in step.calls for old, _ in call.writes)):
        views[value][value.layout] = None

    calls: list[Call] = []
    pieces: dict[Ref, Ref] = {}
    for original in step.calls:
        call = _reading(original, pieces)
        if call.func is aten.convolution_backward.default and wanted(call):
            build = Builder(calls, call)
            _parameter_gradients(call, build)
            if (result := call.outputs[0]) is not None and call.args[-1][0]:
                pieces |= _input_gradient(call, result, list(views[result]), build, evaluate)
        else:
            calls.append(call)
    return step.with_calls(calls)


def _reading(call: Call, pieces: dict[Ref, Ref]) -> Call:
    if pieces.keys().isdisjoint(call.refs):
        return call
    args, kwargs = map_operands(
        lambda x: pieces.get(x, x) if type(x) is Ref else x, (call.args, call.kwargs)
    )
    return replace(call, args=args, kwargs=kwargs)


def can_be_cut(call: Call) -> bool:
    """Whether this is a convolution, or its gradient, in which every row meets the input."""
    if call.func not in (aten.convolution.default, aten.convolution_backward.default):
        return False
    weight, _, *rest = call.args[1 if call.func is aten.convolution.default else 2 :]
    strides, paddings, dilations, _, extras = rest[:5]
    kernels = weight.layout.shape[2:]
    lists = kernels, strides, paddings, dilations, extras
    if any(len(each) != len(kernels) or any(type(n) is not int for n in each) for each in lists):
        return False
    return all(p <= d * (k - 1) and e < s for k, s, p, d, e in zip(*lists, strict=True))


def _parameter_gradients(call: Call, build: Builder) -> None:
    gradient, x, weight, _, strides, paddings, dilations, transposed, _, groups, mask = call.args
    if mask[1]:
        operands = (x, gradient) if transposed else (gradient, x)
        geometry = strides, paddings, dilations, False, (0,) * len(strides), groups
        args = *operands, weight, None, *geometry, (False, True, False)
        build.calls.append(replace(call, args=args, outputs=(None, call.outputs[1], None)))
    if mask[2] and (bias := call.outputs[2]) is not None:
        dims = 0, *range(2, len(gradient.layout.shape))
        build.call(aten.sum.dim_IntList, bias, gradient, dims)


def _input_gradient(
    call: Call, result: Value, views: list[Layout], build: Builder, evaluate: Evaluate
) -> dict[Ref, Ref]:
    """Makes `result`, or else what takes the place of each of its `views`."""
    gradient, _, weight, _, strides, paddings, dilations, transposed, _, groups, _ = call.args
    shapes = (x.layout.shape[2:] for x in (result, gradient, weight))
    extras = tuple(
        0 if transposed else n - ((m - 1) * s - 2 * p + d * (k - 1) + 1)
        for n, m, k, s, p, d in zip(*shapes, strides, paddings, dilations, strict=True)
    )
    geometry = None, strides, paddings, dilations, not transposed, extras, groups
    spans = [_channels(view, result.layout) for view in views]
    if groups != 1 or not all(spans):
        build.call(aten.convolution.default, result, gradient, weight, *geometry)
        return {}
    order, pieces = order_of(result.layout, evaluate), {}
    for view, span in zip(views, filter(None, spans), strict=True):
        layout, part = dense(view.shape, order, view), narrow(weight, int(not transposed), *span)
        piece = build.call(aten.convolution.default, layout, gradient, part, *geometry)
        pieces[Ref(result, view)] = piece
    return pieces


def _channels(view: Layout, whole: Layout) -> tuple[int, int] | None:
    """The first channel and the count, if `view` is some of the channels of `whole`."""
    if len(view.shape) != len(whole.shape) or view.strides != whole.strides:
        return None
    total, count, step = whole.shape[1], view.shape[1], whole.strides[1]
    if (view.shape[0], *view.shape[2:]) != (whole.shape[0], *whole.shape[2:]):
        return None
    if type(total) is not int or type(count) is not int or not 0 < count < total:
        return None
    firsts = (first for first in range(total - count + 1) if first * step == view.offset)
    return next(((first, count) for first in firsts), None)
