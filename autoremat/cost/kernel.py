"""A call reduced to what decides its cost, and its FLOPs and memory traffic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils.flop_counter import flop_registry

from autoremat.capture.ir import Call, Evaluate, Layout, Ref, leaves, map_operands

aten = torch.ops.aten

# PyTorch's FLOP table lacks these, whose leading arguments are those of an operator that it has.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}


@dataclass(frozen=True)
class Kernel:
    """An operator with a concrete `Layout` for each tensor. Repeated blocks have equal kernels."""

    func: Any
    """An operator, or a `Fused` kernel."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outputs: tuple[Layout | None, ...]

    @classmethod
    def of(cls, call: Call, evaluate: Evaluate = int) -> Kernel:
        def concrete(operand: Any) -> Any:
            if type(operand) is Ref:
                layout = operand.layout if evaluate is int else operand.layout.at(evaluate)
                return layout._replace(offset=0) if layout.offset else layout
            if isinstance(operand, torch.Generator):
                return None
            return evaluate(operand) if isinstance(operand, sympy.Basic) else operand

        args, kwargs = map_operands(concrete, (call.args, call.kwargs))
        outputs = tuple(concrete(value and Ref.whole(value)) for value in call.outputs)
        return cls(call.func, args, tuple(kwargs.items()), outputs)

    @property
    def layouts(self) -> list[Layout]:
        """Those of the tensor arguments and the new tensors."""
        return [x for x in leaves((self.args, self.kwargs, self.outputs)) if type(x) is Layout]

    @property
    def moved_bytes(self) -> int:
        return sum(min(x.span_bytes, x.numel * x.dtype.itemsize) for x in self.layouts)

    @property
    def flops(self) -> int:
        """By PyTorch's formulas for products, convolutions and attention; else one per element."""
        packet: Any = getattr(self.func, "overloadpacket", None)
        formula: Any = flop_registry.get(_COUNTED_AS.get(packet, packet))
        if not hasattr(formula, "__wrapped__"):  # the others want real tensors, not shapes
            return max((layout.numel for layout in self.layouts), default=0)
        args, kwargs, outputs = map_operands(_shape, (self.args, dict(self.kwargs), self.outputs))
        return int(formula(*args, **kwargs, out_val=outputs[0] if len(outputs) == 1 else outputs))


def _shape(operand: Any) -> Any:
    return torch.Size(operand.shape) if type(operand) is Layout else operand
