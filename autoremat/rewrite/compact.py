"""Keeps what the backward pass needs in smaller forms, from which it comes back bit for bit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from autoremat.capture.ir import Call, Evaluate, Layout, Ref, Value
from autoremat.capture.step import Step, substituted
from autoremat.rewrite.build import Builder

aten = torch.ops.aten

Unpack = Callable[[Builder], Value]

_WORTHWHILE_BYTES = 1 << 18
_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}
_DRAWS_A_MASK = {aten.bernoulli_.float, aten.native_dropout.default}

# Eight mask bytes, read as one little-endian integer and multiplied by this, leave their bits side
# by side in its top byte. One such byte, multiplied by it, leaves each bit on top of its own byte.
_SPREAD = 0x8040201008040201 - (1 << 64)
_LOW_BITS = 0x0101010101010101


def narrow_noise(step: Step) -> Step:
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
    return step.with_calls(calls)


def _fills_floats_on_cpu(call: Call) -> bool:
    (target,) = call.refs
    layout = target.layout
    whole = layout == target.value.layout and not target.value.external
    return whole and layout.device.type == "cpu" and layout.dtype.is_floating_point


def compact(step: Step, evaluate: Evaluate) -> Step | None:
    """Masks as bits, a ReLU's mask for its output, and short pooling indices, if any."""
    readers: dict[Value, list[Call]] = defaultdict(list)
    for call in step.calls:
        for value in call.reads:
            readers[value].append(call)
    calls: list[Call] = []
    unpackers: dict[Value, Unpack] = {}
    unpacked: dict[Value, Value] = {}
    results = set(step.results)
    for call in step.calls:
        for value in call.reads if not call.forward else ():
            if value in unpackers:
                unpacked[value] = unpackers.pop(value)(Builder(calls, call))
        changes = not unpacked.keys().isdisjoint(call.reads)
        calls.append(substituted(call, unpacked) if changes else call)
        for value in call.makes if call.forward else ():
            if (
                value not in results
                and not value.external
                and evaluate(value.nbytes) >= _WORTHWHILE_BYTES
            ):
                _pack(call, value, readers[value], calls, unpackers, unpacked)
    if len(calls) == len(step.calls):
        return None
    note = "Masks and pooling indices are kept in smaller, lossless forms."
    return replace(step, calls=tuple(calls), notes=(*step.notes, note))


def _pack(
    maker: Call,
    value: Value,
    readers: list[Call],
    calls: list[Call],
    unpackers: dict[Value, Unpack],
    unpacked: dict[Value, Value],
) -> None:
    later = [call for call in readers if not call.forward]
    build, whole, dtype = Builder(calls, maker), Ref.whole(value), value.layout.dtype
    if maker.func in _DRAWS_A_MASK and dtype in (torch.bool, torch.uint8) and _in_octets(value):
        unpack = _as_bits(build, whole)
        if maker.func is aten.native_dropout.default:
            unpackers[value] = unpack
        else:  # its reader is the cast to noise, which a plan can repeat
            unpacked[value] = unpack(build)
    elif later and maker.func in _POOLS and dtype == torch.int64:
        plane = maker.refs[0].layout._replace(
            shape=maker.refs[0].layout.shape[-_POOLS[maker.func] :]
        )
        small = isinstance(plane.numel, int) and plane.numel <= 1 << 15
        short = build.cast(whole, torch.int16 if small else torch.int32)
        unpackers[value] = lambda build: build.cast(short, dtype).value
    elif later and maker.func in (aten.relu.default, aten.relu_.default):
        is_mask = all(
            c.func is aten.threshold_backward.default and c.args[0].value is not value
            for c in later
        )
        if is_mask and maker.refs[0].layout == value.layout:
            mask = build.cast(whole, torch.bool)
            unpackers[value] = lambda build: build.cast(_viewed(mask, torch.uint8), dtype).value


def _in_octets(value: Value) -> bool:
    return value.nbytes % 8 == 0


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
