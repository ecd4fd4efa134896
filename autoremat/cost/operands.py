"""Made-up operands for measuring a kernel.

An accelerator checks data with device-side asserts, and one that fails ends the process. So a
kernel runs there only if values that it must accept are known for each of its operands. A CPU
raises an exception instead, and may be tried with anything but LAPACK's pivots.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoremat.compat._torch import OpOverload, is_composite
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Layout, leaves, map_operands
from autoremat.ir.operators import NLL_LOSSES, by_name, traits_of

aten = torch.ops.aten

# The names of ATen's arguments for which integer zeros are valid: plain data, positions, masks and
# seeds. That leaves out the likes of `pivots`, `repeats`, `lengths` and `offs`.
_ZEROS_ARE_VALID = {
    *("self", "other", "input", "tensors", "src", "source", "value", "values", "grad_output"),
    *("index", "indices", "target", "offsets", "offset2bag", "bag_size", "maximum_indices"),
    *("mask", "condition", "attn_mask", "attn_bias", "elements", "test_elements"),
    *("philox_seed", "philox_offset", "rng_state", "unused", "cum_seq_q", "cum_seq_k"),
}
_PIVOTS = {"pivots", "LU_pivots"}
_PACKED_DATA = (torch.uint8, torch.int8)  # quantized weights and opaque buffers
_ASSERTIONS = {aten._assert_async, aten._functional_assert_async}

# These take a half, but not whatever a weight holds. Nor do random operators.
_TAKE_PROBABILITIES = {aten.binary_cross_entropy, aten.binary_cross_entropy_backward}

# These pass integers on unchanged, so that zeros stay valid as the targets of a fused loss.
_KEEP_INTEGERS = {aten.clone, aten.masked_fill, aten.masked_fill_, aten.where}


def accepts_made_up(kernel: Kernel) -> bool:
    """Whether the kernel can be given `Operands` without risk to the process."""
    if kernel.packet is aten.mkldnn_rnn_layer_backward:
        # A fake forward kernel leaves the last argument empty, and oneDNN would read past its end.
        return kernel.operands[-1].numel != 0
    if kernel.accelerator is None:
        return True
    if not isinstance(kernel.func, OpOverload):
        return not _computes_targets(kernel.func.body.calls)
    if kernel.packet in _ASSERTIONS:
        return False
    known = _ZEROS_ARE_VALID if kernel.func.namespace in ("aten", "torch_nn") else ()
    return kernel.is_pointwise or all(
        name in known or layout.dtype.is_floating_point or layout.dtype in _PACKED_DATA
        for name, layout in _named_layouts(kernel)
        if layout.numel and not layout.dtype.is_complex
    )


def borrowable(kernel: Kernel) -> list[Layout]:
    """The operands for which the model's floating-point tensors can stand in."""
    if not isinstance(kernel.func, OpOverload):
        return kernel.operands
    if kernel.packet is aten.copy_:
        return [x for x in kernel.operands[1:] if x != kernel.operands[0]]
    if (traits := traits_of(kernel.func)).extension:  # its floats may be positions, as in RoIAlign
        return []
    if is_composite(kernel.func):  # as in inference mode. `batch_norm` declares no writes
        return []
    unsafe = traits.writes or traits.may_draw or kernel.packet in _TAKE_PROBABILITIES
    return [] if unsafe else kernel.operands


@dataclass(frozen=True)
class Operands:
    """How the arguments of one kernel are to be made."""

    kernel: Kernel
    borrowed: Mapping[Layout, Tensor]
    shared: bool
    """Whether operands of one dtype share a buffer. That saves memory, but flatters the time."""

    @property
    def nbytes(self) -> int:
        """What a run allocates: the operands and the results, without the workspace."""
        own = (x.span_bytes for x in self.kernel.operands if not self._is_at_hand(x))
        results = (x.span_bytes for x in self.kernel.outputs if x)
        return sum(own) + sum(x.span_bytes for x in self._widest().values()) + sum(results)

    @property
    def apart(self) -> Operands:
        """With a buffer for each operand, except one that is all of a borrowed tensor."""
        whole = {x: data for x, data in self.borrowed.items() if x.span_bytes == data.nbytes}
        return Operands(self.kernel, whole, shared=False)

    def apart_within(self, room_bytes: float) -> Operands:
        """These operands with a buffer each, if that leaves ample room for any workspace."""
        apart = self.apart
        return apart if apart.nbytes * (1 if self.kernel.is_simple else 4) <= room_bytes else self

    def make(self) -> tuple[Any, dict[str, Any]]:
        kernel = self.kernel
        buffers = {kind: _filled(x, kernel) for kind, x in self._widest().items()}

        def operand(x: Any) -> Any:
            if type(x) is not Layout:
                return x
            data = self.borrowed.get(x, buffers.get((x.dtype, x.device)))
            return (_filled(x, kernel) if data is None else data).as_strided(x.shape, x.strides)

        return map_operands(operand, (kernel.args, dict(kernel.kwargs)))

    def _is_at_hand(self, layout: Layout) -> bool:
        return layout in self.borrowed or self._shares(layout)

    def _shares(self, layout: Layout) -> bool:
        func = self.kernel.func
        writes = isinstance(func, OpOverload) and traits_of(func).writes
        return self.shared and not writes and layout.dtype != torch.bool

    def _widest(self) -> dict[tuple[torch.dtype, torch.device], Layout]:
        sharing = (x for x in self.kernel.operands if self._shares(x) and x not in self.borrowed)
        return {(x.dtype, x.device): x for x in sorted(sharing, key=lambda x: x.span_bytes)}


def _filled(layout: Layout, kernel: Kernel) -> Tensor:
    """Valid made-up data: 0 for an index, 1 for a divisor or a pivot, and 0.5 for a float."""
    dtype = layout.dtype
    fill = 0.5 if dtype.is_floating_point else int(kernel.is_pointwise or _takes_pivots(kernel))
    data = torch.full(
        (layout.span_bytes // dtype.itemsize,), fill, dtype=dtype, device=layout.device
    )
    if dtype == torch.bool:
        data[: _selected(kernel, layout)].fill_(True)
    return data


def _takes_pivots(kernel: Kernel) -> bool:
    """Pivots count from one. LAPACK does not check them, and would write outside its matrix."""
    is_operator = isinstance(kernel.func, OpOverload)
    return is_operator and any(name in _PIVOTS for name, _ in _named_layouts(kernel))


def _selected(kernel: Kernel, mask: Layout) -> int | None:
    """How many elements of a mask must be set to agree with the other sizes. None is all."""
    if kernel.packet in (aten.masked_scatter, aten.masked_scatter_):
        return 0
    if kernel.packet is aten.nonzero:
        return kernel.outputs[0].shape[0] if kernel.outputs[0] else 0
    if kernel.packet in (aten.index, aten.masked_select):
        part = kernel.outputs[0]
    elif kernel.packet in (aten.index_put, aten.index_put_, aten._index_put_impl_):
        part = kernel.args[2]
    else:
        return None
    return part.numel * mask.numel // (kernel.args[0].numel or 1) if part else 0


def _named_layouts(kernel: Kernel) -> Iterator[tuple[str, Layout]]:
    for name, operand in by_name(kernel.func, kernel.args, dict(kernel.kwargs)).items():
        yield from ((name, x) for x in leaves(operand) if type(x) is Layout)


def _computes_targets(calls: Any) -> bool:
    """Whether a fused kernel may index with numbers of its own making, which could be any."""
    return any(call.func.overloadpacket in NLL_LOSSES for call in calls) and any(
        traits_of(call.func).pointwise
        and call.func.overloadpacket not in _KEEP_INTEGERS
        and call.makes[0].layout.dtype in (torch.int32, torch.int64)
        for call in calls
    )
