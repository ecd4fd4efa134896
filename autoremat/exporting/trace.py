"""Traces one call of a model, with all that an export must know to stand in for its Python."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from autoremat.capture.graphs.dynamo import Tracer
from autoremat.capture.graphs.joint import Joint, trace_joint
from autoremat.capture.graphs.outputs import Outputs, Seeds
from autoremat.errors import Untraceable
from autoremat.exporting import _tracing
from autoremat.exporting.composites import keep_batch_symbolic
from autoremat.exporting.examples import Examples
from autoremat.exporting.state import require_stateless
from autoremat.ir.calls import plain
from autoremat.ir.step import INCOMING

Outline = dict[str, Any]
"""The shape of a result, as JSON. `build_result` in the Python runtime reads it."""


@dataclass(frozen=True)
class Trace:
    joint: Joint
    loss_only: Joint | None
    """The step with a gradient for the scalar output alone, if there is one among several."""
    operands: tuple[Any, ...]
    """For each input of the step: an example's name, a weight, or the batch size."""
    outline: Outline
    returned: tuple[int, ...]
    """The step's outputs that are tensors, in the order in which the result has them."""
    omitted: tuple[str, ...]
    """The classes of the objects in the result that an export leaves out."""
    varying: tuple[str, ...]
    """The examples whose batch size stayed a symbol."""
    holds_for: Callable[[int], bool]
    """Whether the trace is valid at a batch size."""
    code: str


def trace(model: nn.Module, examples: Examples, any_data: bool) -> Trace:
    """Raises `Untraceable`. `any_data` asks the model for a path that suits any mask."""

    def build(module: fx.GraphModule, inputs: Sequence[Any]) -> Trace:
        require_stateless(module, inputs, examples.tensors.values())
        result = _Result(module)
        keep_batch_symbolic(module)
        joint = trace_joint(module, inputs)
        loss_only = trace_joint(module, inputs, _the_loss) if _has_one_loss(joint) else None
        names = {id(tensor): name for name, tensor in examples.tensors.items()}
        operands = tuple(names.get(id(x), x) for x in inputs)
        sizes = _batch_symbols(module, operands, examples)
        only = examples.batch_size.__eq__
        return Trace(
            joint,
            loss_only,
            operands,
            result.outline,
            tuple(result.returned),
            tuple(result.omitted),
            tuple(sizes),
            _tracing.size_guard(list(sizes.values())) if sizes else only,
            "".join(part.code for part in module.modules() if isinstance(part, fx.GraphModule)),
        )

    try:
        with torch.enable_grad(), _tracing.exporting(any_data):
            tracer = Tracer[Trace](types.MethodType(_call, model))
            return tracer.trace(build, lambda found, _: found, examples.args, examples.kwargs)
    except Untraceable as refusal:
        if error := _tracing.model_error(refusal):
            raise Untraceable(f"it raises {error!r}") from refusal
        raise


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    return _mark_result(_nested(model(*args, **kwargs)))


@torch.compiler.allow_in_graph
def _mark_result(nested: Any) -> Tensor:
    """Puts the result's nesting into the graph, since Dynamo returns outputs in its own order."""
    return torch.empty(0)


def _nested(value: Any) -> tuple[str, Any, Any]:
    """A result as `(kind, keys, parts)`, in tuples alone. TorchDynamo traces this."""
    if value is None or isinstance(value, (Tensor, bool, int, float, str)):
        return "leaf", (), value
    if isinstance(value, dict):
        kind, parts = "dict" if type(value) is dict else "record", dict(value.items())
    elif dataclasses.is_dataclass(value):
        kind, parts = "record", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", tuple(value._fields), tuple([_nested(part) for part in value])
    elif isinstance(value, (tuple, list)):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, (), tuple([_nested(part) for part in value])
    else:
        return "omitted", (), type(value).__name__
    return kind, tuple(parts), tuple([_nested(part) for part in parts.values()])


class _Result:
    """Makes the leaves of the marked result the graph's outputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.outputs: dict[fx.Node, int] = {}
        self.returned: list[int] = []
        self.omitted: list[str] = []
        graph = module.graph
        (mark,) = graph.find_nodes(op="call_function", target=_mark_result)
        self.outline = self._outline(mark.args[0])
        graph.output_node().args = (tuple(self.outputs),)
        graph.erase_node(mark)
        module.recompile()

    def _outline(self, nested: Any) -> Outline:
        kind, keys, parts = nested
        if kind == "omitted":
            self.omitted.append(parts)
            return {"kind": "constant", "value": None}
        if kind != "leaf":
            return {"kind": kind, "keys": list(keys), "parts": list(map(self._outline, parts))}
        if not isinstance(parts, fx.Node):
            return {"kind": "constant", "value": parts}
        index = self.outputs.setdefault(parts, len(self.outputs))
        if isinstance(parts.meta["example_value"], Tensor):
            self.returned.append(index)
        return {"kind": "output", "index": index}


def _has_one_loss(joint: Joint) -> bool:
    shapes = [call.makes[0].layout.shape for call in joint.step.calls if call.func is INCOMING]
    return len(shapes) > 1 and shapes.count(()) == 1


def _the_loss(outputs: Outputs) -> Seeds:
    return Seeds(outputs.scalars)


def _batch_symbols(
    module: fx.GraphModule, operands: Sequence[Any], examples: Examples
) -> dict[str, torch.SymInt]:
    sizes = {
        name: node.meta["example_value"].shape[examples.batch_dim]
        for node, name in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True)
        if isinstance(name, str) and name in examples.batched
    }
    return {name: size for name, size in sizes.items() if not isinstance(plain(size), int)}
