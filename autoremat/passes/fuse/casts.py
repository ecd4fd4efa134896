"""Spares the launches that autocast spends on casts.

Each weight is cast on its way in and its gradient on its way out. Those casts have
no neighbour to fuse with, and on a GPU they can be a quarter of all launches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap

import torch
from torch import Tensor

from autoremat.compat._torch import copy_all, empty_on_current_gpu
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value
from autoremat.ir.step import Fused, Step, substituted
from autoremat.passes.fuse.kernel import fused_call
from autoremat.passes.fuse.sums import bias_gradients
from autoremat.solve.manual import Manual

aten = torch.ops.aten

_LARGEST_BATCH_BYTES = 32 << 20  # about a bucket of DDP, so that gradients are not held back


def with_casts_shared(step: Step, manual: Manual) -> Step:
    """Cast an activation once, however many products read it, as query, key and value do."""
    own = {old for call in step.calls for old, _ in call.writes}.union(step.results)
    firsts: dict[tuple[Ref, Layout], Call] = {}
    shared: dict[Value, Value] = {}
    calls = []
    for original in step.calls:
        call = (
            original if shared.keys().isdisjoint(original.reads) else substituted(original, shared)
        )
        if call.forward and call.func is aten._to_copy.default and call.makes[0] not in own:
            first = firsts.setdefault((call.refs[0], call.makes[0].layout), call)
            if first is not call and manual.treats_alike(call.module, first.module):
                shared[call.makes[0]] = first.makes[0]
                continue
        calls.append(call)
    return step.with_calls(calls)


def with_casts_batched(step: Step, evaluate: Evaluate, manual: Manual) -> Step:
    """A weight's cast moves up to the first in its batch, and a gradient's down to the last.

    What a batch holds early or late is at most as large as the widest activation.
    """
    activations = (value for call in step.calls if call.forward for value in call.makes)
    widest_bytes = max((evaluate(value.nbytes) for value in activations), default=0)
    calls = dict(enumerate(step.calls))
    for positions in _batches(step, min(widest_bytes, _LARGEST_BATCH_BYTES), manual):
        if len(positions) > 1:
            members = [step.calls[position] for position in positions]
            place = positions.pop(0 if members[0].forward else -1)
            batch = fused_call(members, [call.makes[0] for call in members], {}, _Casts)
            calls[place] = replace(batch, module=calls[place].module, source=calls[place].source)
            for position in positions:
                del calls[position]
    return step.with_calls(calls.values())


def _batches(step: Step, limit_bytes: int, manual: Manual) -> Iterator[list[int]]:
    read = {value for call in step.calls for value in call.reads}
    written = {old for call in step.calls for old, _ in call.writes}
    weights = step.parameters - written
    sums = bias_gradients(step)  # their casts join the kernels that make them
    batch: list[int] = []
    batch_bytes = 0
    for position, call in enumerate(step.calls):
        if not _is_plain_cast(call) or call.reads[0] in sums:
            continue
        source, result = call.reads[0], call.makes[0]
        if source not in weights if call.forward else result in read or source in written:
            continue
        first = step.calls[batch[0]] if batch else call
        alike = _kind(call) == _kind(first) and manual.treats_alike(call.module, first.module)
        repeated = any(source in step.calls[earlier].reads for earlier in batch)
        held_bytes = result.nbytes if call.forward else call.refs[0].layout.span_bytes
        if not alike or repeated or batch_bytes + held_bytes > limit_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(position)
        batch_bytes += held_bytes
    yield batch


def _is_plain_cast(call: Call) -> bool:
    """Whether a call changes only the type of a CUDA tensor whose size is fixed."""
    if call.func is not aten._to_copy.default:
        return False
    source, result = call.refs[0].layout, call.makes[0].layout
    same = source._replace(dtype=result.dtype, offset=result.offset) == result
    return same and result.device.type == "cuda" and isinstance(result.numel, int)


def _kind(cast: Call) -> tuple[object, ...]:
    return cast.forward, cast.refs[0].layout.dtype, cast.makes[0].layout.dtype


class _Casts(Fused):
    """Casts several tensors in one launch."""

    def __init__(self, name: str, key: str, body: Step) -> None:
        super().__init__(name, key, body)
        layouts = [ref.layout for ref in body.outputs]
        self._results = [(x.shape, x.strides, x.dtype) for x in layouts]
        self._gpu = layouts[0].device.index

    def __call__(self, *sources: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(self._gpu):
            results = list(starmap(empty_on_current_gpu, self._results))
        copy_all(results, sources)
        return results
