"""Runs each block of a residual network in chunks, so that only the residual stream is ever whole.

In a transformer, the queries, keys, values and normalized inputs are no wider than the stream, so
no threshold on size tells them from it. Chunking them all would put every layer into one loop,
which holds a chunk of each layer's activations at once. Here the stream stays whole, and so each
attention block and each MLP gets loops of its own. Fused attention is split by sample.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value
from autoremat.ir.dimensions import is_attention, rule
from autoremat.ir.operators import argument, is_random
from autoremat.ir.step import Step, substituted
from autoremat.passes.chunk import chunk
from autoremat.passes.grains import PRODUCTS, Grain, activations, chunk_size

aten = torch.ops.aten

_NARROW = 16  # a value is not split if the stream is this many times as large
_STREAM_CHUNKS = 4  # this many chunks are as large as the stream
_MOST_CHUNKS = 128  # in one loop, such as that of a head with a large vocabulary


def chunk_blocks(step: Step, evaluate: Evaluate) -> Step | None:
    """None unless the step has a residual stream, with matrix products in its blocks."""
    forward = [call for call in step.calls if call.forward]
    masks = _masks(forward, step.parameters)
    sizes = {value: evaluate(value.layout.numel) for value in activations(step) - masks}
    products = [sizes.get(call.makes[0], 0) for call in forward if call.func in PRODUCTS] or [0]
    typical, widest = statistics.median_high(products), max(products)
    wide = {value for value, size in sizes.items() if size * _NARROW > typical}

    cuts = [*_bottlenecks(forward, wide), *_bottlenecks(step.calls[len(forward) :], wide)]
    readers = Counter(value for call in forward for value in call.reads)
    streams = {sizes[value] for value in cuts if readers[value] > 1 and sizes[value] <= widest}
    if not streams:
        return None
    grain = Grain(
        wide=min(streams) // _NARROW,
        chunk=chunk_size(min(streams) // _STREAM_CHUNKS),
        most_chunks=_MOST_CHUNKS,
        whole=frozenset(masks.union(value for value in cuts if sizes[value] in streams)),
    )
    return chunk(_stacked_in_place(_without_seeds(step)), grain, evaluate)


def _masks(forward: Sequence[Call], parameters: frozenset[Value]) -> set[Value]:
    """The values that depend on no weight and no random draw, such as attention masks and rotary
    tables. Layers or samples often share them."""
    others, masks = set(parameters), set[Value]()
    for call in forward:
        is_mask = others.isdisjoint(call.reads) and not is_random(call)
        (masks if is_mask else others).update(call.makes)
    return masks


def _bottlenecks(calls: Sequence[Call], wide: set[Value]) -> Iterator[Value]:
    """Each wide value that, once made, is the only one that later `calls` have yet to read."""
    last_reader = {value: call for call in calls for value in call.reads}
    alive: set[Value] = set()
    for call in calls:
        alive -= {value for value in call.reads if last_reader[value] is call}
        alive |= {value for value in call.makes if value in wide and value in last_reader}
        if len(alive) == 1:
            yield from alive.intersection(call.makes)


def _without_seeds(step: Step) -> Step:
    """CUDA's attention hands its backward a random seed, which has no chunks. Without dropout the
    seed is not used, so the backward gets zeros instead."""
    seeds: set[Value] = set()
    calls: list[Call] = []
    for call in step.calls:
        if is_attention(call) and (labels := rule(call)):
            read = (value for value in call.reads if value in seeds)
            zeros = {value: Builder(calls, call).full(value.layout, 0).value for value in read}
            seeds.update(v for v, dims in zip(call.makes, labels[1], strict=True) if not any(dims))
            call = substituted(call, zeros)
        calls.append(call)
    return step.with_calls(calls)


def _stacked_in_place(step: Step) -> Step:
    """Where a stack is only copied into another order, copy its parts straight there.

    The gradient of `qkv.unbind(0)` is such a stack. Its outermost dimension is not the samples, so
    it could not be split.
    """
    uses = Counter([*step.results, *(value for call in step.calls for value in call.reads)])
    stacks = {call.makes[0]: call for call in step.calls if call.func is aten.stack.default}
    replaced: dict[Call, list[Call]] = {}
    for clone in (call for call in step.calls if call.func is aten.clone.default):
        source, (result,) = clone.args[0], clone.makes
        stack = stacks.get(source.value) if uses[source.value] == 1 else None
        if stack and (parts := _parts(stack, source.layout, result.layout)):
            build = Builder(replaced.setdefault(stack, []), stack)
            value, replaced[clone] = build.empty(result.layout).value, []
            for part, tensor in zip(parts, stack.refs, strict=True):
                after = result if part is parts[-1] else None
                value = build.write(aten.copy_.default, Ref(value, part), tensor, after=after).value
    return step.with_calls(new for call in step.calls for new in replaced.get(call, [call]))


def _parts(stack: Call, permuted: Layout, copy: Layout) -> list[Layout]:
    """Where each stacked tensor lies in the copy. Empty unless `permuted` is all of the stack."""
    stacked = stack.makes[0].layout
    own, seen = (list(zip(x.shape, x.strides, strict=True)) for x in (stacked, permuted))
    if Counter(own) != Counter(seen) or permuted[2:] != stacked[2:]:
        return []
    strides = [copy.strides[seen.index(dim)] for dim in own]
    pitch = strides.pop(argument(stack, "dim"))
    part = copy._replace(shape=stack.refs[0].layout.shape, strides=tuple(strides))
    return [part._replace(offset=n * pitch) for n in range(len(stack.refs))]
