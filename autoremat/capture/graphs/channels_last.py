"""Runs a graph's convolutions channels-last, which spares the CPU's kernels their reordering."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, fx

from autoremat.ir.calls import Ref, Value
from autoremat.ir.operators import is_random
from autoremat.ir.step import Step


def channels_last(module: fx.GraphModule) -> fx.GraphModule | None:
    """The changed copy of Dynamo's graph, or None if it has no such convolution."""
    if not _convolutions(module.graph):
        return None
    graph = copy.deepcopy(module.graph)
    for node in _convolutions(graph):
        node.target = _convolve
    return fx.GraphModule(module, graph)


def means_the_same(changed: Step, step: Step) -> bool:
    """Whether two traces compute the same. Strides decide whether a reshape aliases or copies, and
    where random numbers land."""
    pairs = zip(changed.outputs, step.outputs, strict=True)
    return _dataflow(changed) == _dataflow(step) and all(
        ours.layout.agrees_with(eager.layout.strides) for ours, eager in pairs if type(ours) is Ref
    )


def _convolutions(graph: fx.Graph) -> list[fx.Node]:
    nodes = graph.find_nodes(op="call_function", target=torch.conv2d)
    results = {node: node.meta.get("example_value") for node in nodes if node.args}
    return [node for node, y in results.items() if y is not None and y.is_cpu and y.dim() == 4]


def _convolve(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.conv2d(x.contiguous(memory_format=torch.channels_last), *args, **kwargs)


def _dataflow(step: Step) -> list[object]:
    """Each forward call with the origins of its operands, looking through copies."""
    origins: dict[Value, object] = {}
    flow: list[object] = []
    for call in step.calls:
        if call.func is torch.ops.aten.clone.default:
            origins[call.makes[0]] = origins.get(call.reads[0])
        elif call.forward:
            drawn = call.makes[0].layout if is_random(call) else None
            flow.append((call.func, [origins.get(ref.value) for ref in call.refs], drawn))
            origins |= {value: (len(flow), n) for n, value in enumerate(call.makes)}
    return flow
