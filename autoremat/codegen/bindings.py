"""Calls the commonest operators through their Python bindings, which take less host time.

`torch.ops.aten.mm.default(a, b)` and `torch.mm(a, b)` reach the same kernel, and the second does
so about a microsecond sooner. A step has a thousand such calls or more.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from autoremat.ir.emit import Emitter

aten = torch.ops.aten

# Only those whose binding takes the same arguments, and picks this very overload for them. A name
# stands for a method.
_BINDINGS: dict[Any, Callable[..., Any] | str] = {
    aten.add.Tensor: torch.add,
    aten.add.out: torch.add,
    aten.add_.Tensor: "add_",
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.clone.default: torch.clone,
    aten.embedding.default: torch.embedding,
    aten.gelu.default: torch.nn.functional.gelu,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.mul.out: torch.mul,
    aten.mul_.Tensor: "mul_",
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.relu_.default: torch.relu_,
    aten.sigmoid_.default: torch.sigmoid_,
    aten.sub.Tensor: torch.sub,
    aten.sum.dim_IntList: torch.sum,
    aten.tanh_.default: torch.tanh_,
}


def use_bindings(emitter: Emitter) -> None:
    """Rewrites the emitted calls, in place, into their quicker forms.

    An operator takes a number for any tensor. A binding may not, so such a call stays as it is.
    """
    for node in emitter.graph.nodes:
        if not (node.args and emitter.is_tensor(node.args[0])):
            continue
        if node.target is aten._to_copy.default and _is_plain_cast(node.kwargs):
            node.op, node.target = "call_method", "to"
            node.kwargs = {k: v for k, v in node.kwargs.items() if k != "layout"} | {"copy": True}
        elif node.target == "view" and node.args[1]:  # `view(2, 3)` is quicker than `view((2, 3))`
            node.args = (node.args[0], *node.args[1])
        elif node.op == "call_function":
            node.target = _BINDINGS.get(node.target, node.target)
            node.op = "call_method" if isinstance(node.target, str) else node.op


def _is_plain_cast(options: Mapping[str, Any]) -> bool:
    """Whether `Tensor.to` does the same. `layout` is ignored, since all tensors are strided."""
    return options.get("dtype") is not None and options.keys() <= {"dtype", "device", "layout"}
