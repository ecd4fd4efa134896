"""Which values of a step are worth splitting into chunks, and how finely."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from autoremat.ir.calls import Call, Evaluate, Layout, Ref, Value
from autoremat.ir.dimensions import is_attention, is_elementwise
from autoremat.ir.step import Step
from autoremat.support.walk import reached

aten = torch.ops.aten

_SMALLEST_CHUNK = 1 << 17  # elements; below this, overhead outweighs the memory
_GAP = 2  # between the classes of size that count as wide and those that do not
_MOST_CLASSES = 3
_LADDER = 8, 16, 32, 64, 128, 256  # chunks
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}


@dataclass(frozen=True)
class Grain:
    """Values of over `wide` elements are split, into chunks of about `chunk` elements."""

    wide: int
    chunk: int
    whole: frozenset[Value] = frozenset()
    """Values that are not split, however wide."""
    most_chunks: int | None = None
    """A chain that would need more gets larger chunks."""


def chunk_size(numel: int) -> int:
    """That many elements, unless a chunk so small would not be worth its overhead."""
    return max(numel, _SMALLEST_CHUNK)


def grains(step: Step, evaluate: Evaluate) -> list[Grain]:
    """Ways to chunk the step, from the widest tensors alone to finer ones.

    Fused attention stays whole. It splits only by sample, and the calls around it split by token.
    """
    attention = filter(is_attention, step.calls)
    whole = frozenset(value for call in attention for value in (*call.reads, *call.makes))
    return [replace(grain, whole=whole) for grain in _by_size(step, evaluate)]


def _by_size(step: Step, evaluate: Evaluate) -> list[Grain]:
    forward = {value for call in step.calls if call.forward for value in call.makes}
    sizes = {value: evaluate(value.layout.numel) for value in activations(step)}
    numels = sorted({sizes[value] for value in sizes.keys() & forward}, reverse=True)
    found: list[Grain] = []
    for larger, smaller in itertools.pairwise([*numels, 0]):
        if larger >= _GAP * chunk_size(smaller) and len(found) < _MOST_CLASSES:
            most_chunks = 64 if found else 16
            # An input's gradient can be larger than any narrow value of the forward pass.
            narrow = max((n for n in sizes.values() if _GAP * n <= larger), default=0)
            found.append(Grain(narrow, chunk_size(max(narrow, numels[0] // most_chunks))))
    if found and _is_only_heads(step, found[0], evaluate):
        return _ladder(found, numels[0])
    return found + [Grain(last.wide, last.chunk // 2) for last in found[-1:]]


def _is_only_heads(step: Step, grain: Grain, evaluate: Evaluate) -> bool:
    """Whether the step has products, each with a wide result, and no convolution."""
    forward = [call for call in step.calls if call.forward]
    products = [call for call in forward if call.func in PRODUCTS]
    return (
        bool(products)
        and all(evaluate(call.makes[0].layout.numel) > grain.wide for call in products)
        and all(call.func is not aten.convolution.default for call in forward)
    )


def _ladder(classes: list[Grain], widest: int) -> list[Grain]:
    """Many sizes of chunk, for a step of heads alone: it is short, and chunks set its peak."""
    first, *finer = classes
    sizes = dict.fromkeys(max(-(-widest // count), _SMALLEST_CHUNK // 2) for count in _LADDER)
    rungs = [Grain(first.wide, size) for size in sizes]
    return rungs + [Grain(grain.wide, rungs[-1].chunk) for grain in finer]


def activations(step: Step) -> set[Value]:
    """The values that are neither a weight in another form nor a weight's gradient.

    Those are known by their shape, unless an activation has that shape too, as the logits do when
    there are as many tokens as hidden units.
    """
    makers = {value: call for call in step.calls for value in call.makes}
    products = [call for call in step.calls if call.forward and call.func in PRODUCTS]
    weights = set(step.parameters).union(*(_matrix(call, makers) for call in products))
    gradients = [ref.value for at, ref in step.gradients.items() if step.inputs[at] in weights]
    for gradient in gradients:
        weights |= _elementwise_sources(gradient, makers)
    shapes = {_unordered(value.layout) for value in weights if value.external}
    shapes -= {_unordered(c.makes[0].layout) for c in products if not weights.issuperset(c.reads)}
    made = (value for value in makers if not value.external and value not in weights)
    return {value for value in made if _unordered(value.layout) not in shapes}


def _matrix(product: Call, makers: Mapping[Value, Call]) -> Iterable[Value]:
    """The right factor and what it is made from, if that is an input, cast or dequantized."""
    factor: Ref = product.refs[-1]
    if product.func is aten.bmm.default and factor.layout.strides[0] != 0:
        return ()
    found = _elementwise_sources(factor.value, makers)
    return found if all(v.external or is_elementwise(makers[v]) for v in found) else ()


def _elementwise_sources(value: Value, makers: Mapping[Value, Call]) -> set[Value]:
    """`value`, and the values of its size from which it comes element by element."""

    def sources(each: Value) -> list[Value]:
        maker = makers.get(each)
        reads = maker.reads if maker is not None and is_elementwise(maker) else []
        return [read for read in reads if read.layout.numel == value.layout.numel]

    return reached([value], sources)


def _unordered(layout: Layout) -> tuple[object, ...]:
    return tuple(sorted(layout.shape, key=hash))
