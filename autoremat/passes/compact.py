"""Keeps what the backward pass needs in smaller forms, from which it comes back bit for bit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.ir.build import Builder, fills
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value
from autoremat.ir.step import Step, substituted
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.tidy import without_dead_calls

aten = torch.ops.aten

Unpack = Callable[[Builder], Value]

_WORTHWHILE_BYTES = 1 << 18
_RELUS = aten.relu.default, aten.relu_.default
_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}

# Eight mask bytes, read as one little-endian integer and multiplied by this, leave their bits side
# by side in its top byte. One such byte, multiplied by it, leaves each bit on top of its own byte.
_SPREAD = 0x8040201008040201 - (1 << 64)
_LOW_BITS = 0x0101010101010101


def narrow_noise(step: Step) -> Step | None:
    """Draw the CPU's dropout noise as bytes and cast it, so that a plan can keep the bytes.

    Drawing takes far longer than the cast, and gives the same stream whatever the type.
    """
    calls: list[Call] = []
    for call in step.calls:
        if call.func is not aten.bernoulli_.float or not _fills_floats_on_cpu(call):
            calls.append(call)
            continue
        (noise,), build = call.makes, Builder(calls, call)
        empty = build.empty(noise.layout._replace(dtype=torch.uint8))
        build.cast(
            build.write(call.func, empty, *call.args[1:], **call.kwargs), noise.layout.dtype, noise
        )
    return without_dead_calls(step.with_calls(calls)) if len(calls) > len(step.calls) else None


def _fills_floats_on_cpu(call: Call) -> bool:
    layout = call.refs[0].layout
    return _makes_all(call) and layout.device.type == "cpu" and layout.dtype.is_floating_point


def _makes_all(call: Call) -> bool:
    """Whether a call with one result decides every byte of a storage of the step's own."""
    (value,) = call.makes
    in_part = call.writes and call.refs[0].layout != value.layout
    return not in_part and not value.external and fills(Ref.whole(value))


def compact(step: Step, evaluate: Evaluate) -> Step | None:
    """Masks as bits, a ReLU's mask for its output, and short pooling indices, if any."""
    packer = _Packer(step, evaluate)
    for call in step.calls:
        packer.add(call)
    if len(packer.calls) == len(step.calls):
        return None
    return replace(
        step,
        calls=tuple(packer.calls),
        notes=(*step.notes, "Masks and pooling indices are kept in smaller, lossless forms."),
        assumptions=(*step.assumptions, *packer.sizes.relations),
    )


class _Packer:
    def __init__(self, step: Step, evaluate: Evaluate) -> None:
        self.calls: list[Call] = []
        self.sizes = Assumptions(evaluate)
        self._readers: dict[Value, list[Call]] = defaultdict(list)
        for call in step.calls:
            for value in call.reads:
                self._readers[value].append(call)
        self._left_alone = {*step.results, *(old for c in step.calls for old, _ in c.writes)}
        self._unpackers: dict[Value, Unpack] = {}
        self._unpacked: dict[Value, Value] = {}

    def add(self, call: Call) -> None:
        for value in call.reads if not call.forward else ():
            if value in self._unpackers:
                self._unpacked[value] = self._unpackers.pop(value)(Builder(self.calls, call))
        changes = not self._unpacked.keys().isdisjoint(call.reads)
        self.calls.append(substituted(call, self._unpacked) if changes else call)
        if call.forward and call.makes:
            value = call.makes[-1]  # masks and indices are second results
            worthwhile = self.sizes.evaluate(value.nbytes) >= _WORTHWHILE_BYTES
            if worthwhile and not value.external and value not in self._left_alone:
                self._pack(call, value)

    def _pack(self, maker: Call, value: Value) -> None:
        later = [call for call in self._readers[value] if not call.forward]
        build, whole, dtype = Builder(self.calls, maker), Ref.whole(value), value.layout.dtype
        in_octets = dtype in (torch.bool, torch.uint8) and value.nbytes % 8 == 0
        if maker.func is aten.bernoulli_.float and in_octets and _makes_all(maker):
            # Its reader is the cast to noise, which a plan can repeat.
            self._unpacked[value] = _as_bits(build, whole)(build)
        elif later and maker.func is aten.native_dropout.default and in_octets:
            self._unpackers[value] = _as_bits(build, whole)
        elif later and maker.func in _POOLS and (index_type := self._index_type(maker)):
            short = build.cast(whole, index_type)
            self._unpackers[value] = lambda build: build.cast(short, dtype).value
        elif later and maker.func in _RELUS and _makes_all(maker) and _only_signs(later, value):
            mask = _viewed(build.cast(whole, torch.bool), torch.uint8)
            self._unpackers[value] = lambda build: build.cast(mask, dtype).value

    def _index_type(self, pool: Call) -> torch.dtype | None:
        plane = math.prod(pool.refs[0].layout.shape[-_POOLS[pool.func] :])
        if isinstance(plane, int) and plane <= 1 << 15:
            return torch.int16
        return torch.int32 if self.sizes.less(plane, 1 << 31) else None


def _only_signs(readers: list[Call], value: Value) -> bool:
    """Whether these calls ask of `value` only where it is above zero."""
    return all(
        call.func is aten.threshold_backward.default
        and call.args[0].value is not value
        and call.args[2] == 0
        for call in readers
    )


def _viewed(ref: Ref, dtype: torch.dtype) -> Ref:
    return Ref(ref.value, ref.layout._replace(dtype=dtype))


def _as_bits(build: Builder, mask: Ref) -> Unpack:
    words = Layout.contiguous((mask.value.nbytes // 8,), mask.layout._replace(dtype=torch.int64))
    gathered = build.call(aten.mul.Tensor, words, Ref(mask.value, words), _SPREAD)
    top_bytes = words._replace(strides=(8,), offset=7, dtype=torch.uint8)
    bits = build.call(
        aten.clone.default, words._replace(dtype=torch.uint8), Ref(gathered.value, top_bytes)
    )

    def unpack(build: Builder) -> Value:
        spread = build.write(aten.mul_.Tensor, build.cast(bits, torch.int64), _SPREAD)
        lowered = build.write(aten.__irshift__.Scalar, spread, 7)
        return build.write(aten.bitwise_and_.Scalar, lowered, _LOW_BITS).value

    return unpack
