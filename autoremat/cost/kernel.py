"""`Kernel`: a call reduced to what decides its cost, with its FLOPs and memory traffic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.utils.flop_counter import flop_registry

from autoremat.ir.calls import Call, Evaluate, Layout, Ref, leaves, map_operands
from autoremat.ir.dimensions import is_attention
from autoremat.ir.inplace import is_softmax_of_rows
from autoremat.ir.operators import traits_of

aten = torch.ops.aten

# PyTorch's FLOP table lacks these, whose leading arguments are those of an operator that it has.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}

# Elementwise too, though PyTorch does not tag them so.
_COPIES = {
    *(aten._to_copy, aten.copy_, aten.fill_, aten.zero_),
    *(aten.empty, aten.empty_strided, aten.full, aten.ones, aten.zeros),
}
_ACCUMULATING = {
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm}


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

    def at(self, evaluate: Evaluate) -> Kernel:
        """This kernel with numbers for its symbolic sizes."""

        def concrete(operand: Any) -> Any:
            if type(operand) is Layout:
                return operand.at(evaluate)
            return evaluate(operand) if isinstance(operand, sympy.Basic) else operand

        return Kernel(self.func, *map_operands(concrete, (self.args, self.kwargs, self.outputs)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.func, self.args, self.kwargs, self.outputs))

    @property
    def packet(self) -> Any:
        """The operator with all of its overloads, or None for a fused kernel."""
        return getattr(self.func, "overloadpacket", None)

    @cached_property
    def operands(self) -> list[Layout]:
        return [x for x in leaves((self.args, self.kwargs)) if type(x) is Layout]

    @property
    def layouts(self) -> list[Layout]:
        """The layouts of its tensor arguments and of the tensors that it makes."""
        return [*self.operands, *filter(None, self.outputs)]

    @property
    def accelerator(self) -> torch.device | None:
        """The device that runs it, unless that is the CPU."""
        return next((x.device for x in reversed(self.layouts) if x.device.type != "cpu"), None)

    @property
    def accumulator_bytes(self) -> int:
        """The float32 buffer in which CUDA's fused attention sums the query's gradient."""
        return 4 * self.operands[1].numel if self.packet in _ACCUMULATING else 0

    @property
    def is_pointwise(self) -> bool:
        return self.packet is not None and traits_of(self.func).pointwise

    @property
    def is_simple(self) -> bool:
        """Whether it has one algorithm for all sizes, with no temporaries but copies of operands.

        BLAS allocates nothing through PyTorch. A CPU gives large products in lower precision to
        oneDNN, which does.
        """
        if is_softmax_of_rows(self.func, self.args):
            dense = Layout.contiguous(self.operands[0].shape, self.operands[0])
            return all(layout == dense for layout in self.layouts)
        if self.packet not in _PRODUCTS:
            return self.is_pointwise or self.packet in _COPIES
        first = self.operands[0]
        if not all(1 in x.strides[-2:] and 0 not in x.strides for x in self.operands[-2:]):
            return False
        mkldnn: Any = torch.backends.mkldnn
        full_precision = mkldnn.matmul.fp32_precision in ("none", "ieee")
        return first.device.type != "cpu" or (first.dtype.itemsize >= 4 and full_precision)

    @property
    def moved_bytes(self) -> int:
        return sum(min(x.span_bytes, x.numel * x.dtype.itemsize) for x in self.layouts)

    @cached_property
    def flops(self) -> int:
        """By PyTorch's formulas for products, convolutions and attention; else one per element."""
        formula: Any = flop_registry.get(_COUNTED_AS.get(self.packet, self.packet))
        if not hasattr(formula, "__wrapped__"):  # the others want real tensors, not shapes
            return max((layout.numel for layout in self.layouts), default=0)
        args, kwargs, outputs = map_operands(_shape, (self.args, dict(self.kwargs), self.outputs))
        if is_attention(Call(self.func, (), {}, ())):  # torch 2.11 counts no grouped heads
            args = [_with_heads(x, args[0][1]) for x in args]
        return int(formula(*args, **kwargs, out_val=outputs[0] if len(outputs) == 1 else outputs))


def _with_heads(shape: Any, heads: int) -> Any:
    is_attended = isinstance(shape, torch.Size) and len(shape) == 4
    return torch.Size((shape[0], heads, *shape[2:])) if is_attended else shape


def _shape(operand: Any) -> Any:
    return torch.Size(operand.shape) if type(operand) is Layout else operand
