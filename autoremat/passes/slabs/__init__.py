"""Runs convolutions a slab at a time: some samples, or some rows of pixels or voxels with a halo.

Each wide convolution becomes a loop, which bounds its workspace. Cheap calls around it, such as
concatenation, upsampling, pooling, activations and a per-pixel loss, move into the loops that need
their results, so those are never whole. The solver keeps or recomputes what lies between the loops.

`gradients` and `norms` respell calls that cannot be cut as they are, `cuts` finds the axes,
`placement` forms the loops, and `trip` and `convolve` write their bodies.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.operators import argument
from autoremat.ir.step import Step
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.slabs.convolve import unfolds
from autoremat.passes.slabs.cuts import BATCH, SPATIAL, Cuts
from autoremat.passes.slabs.gradients import can_be_cut, with_gradients_apart
from autoremat.passes.slabs.norms import with_norms_opened
from autoremat.passes.slabs.placement import Placement, Sweep
from autoremat.passes.slabs.trip import loop_over_slabs
from autoremat.passes.splittable import splittable
from autoremat.passes.tidy import without_dead_calls

aten = torch.ops.aten

_SMALLEST_SLAB = 1 << 16  # elements; below this, overhead outweighs the memory
_WIDE = 8  # a value is cut unless the widest is this many times as large
_LADDER = (8, False), (32, True)  # slabs of the widest value, and whether to be thorough


@dataclass(frozen=True)
class Slabbing:
    """Values of over `wide` elements are cut along `dim`, into slabs of about `numel` elements."""

    dim: int
    wide: int
    numel: int
    thorough: bool
    """Whether to cut norms too, and to repeat a widening convolution in each loop that needs it."""


def slabbings(step: Step, evaluate: Evaluate) -> list[Slabbing]:
    """Ways to cut the step, from coarse to fine. There are none without a wide convolution."""
    convolutions = (c for c in step.calls if c.func is aten.convolution.default and can_be_cut(c))
    maps = [x.layout.at(evaluate) for c in convolutions for x in (c.refs[0], c.makes[0])]
    widest = max(maps, key=lambda layout: layout.numel, default=None)
    if widest is None or widest.numel < 4 * _SMALLEST_SLAB:
        return []
    return [
        Slabbing(
            BATCH if widest.shape[BATCH] >= slabs else SPATIAL,
            max(widest.numel // _WIDE, _SMALLEST_SLAB),
            max(widest.numel // slabs, _SMALLEST_SLAB),
            thorough,
        )
        for slabs, thorough in _LADDER
    ]


def in_slabs(step: Step, slabbing: Slabbing, evaluate: Evaluate) -> Step | None:
    """The step with its wide convolutions in loops, or None if none can be cut."""

    def is_wide(value: Value) -> bool:
        return evaluate(value.layout.numel) > slabbing.wide

    def wanted(call: Call) -> bool:
        if not can_be_cut(call):
            return False
        forward = call.func is aten.convolution.default
        maps = call.refs[0].layout, (call.makes[0] if forward else call.refs[1]).layout
        taps = math.prod(argument(call, "weight").layout.shape[2:]) if unfolds(call) else 1
        return max(evaluate(layout.numel) for layout in maps) * taps > slabbing.wide

    step = splittable(step, lambda layout: evaluate(layout.numel) > slabbing.wide)
    if slabbing.thorough:
        step = with_norms_opened(step, is_wide, evaluate)
    before = set(step.calls)
    step = without_dead_calls(with_gradients_apart(step, wanted, evaluate))
    convolutions = {
        call
        for call in step.calls
        if (call.func is aten.convolution.default and (call not in before or wanted(call)))
        or (call.func is aten.convolution_backward.default and wanted(call))
    }
    sizes = Assumptions(evaluate)
    cuts = Cuts(step, convolutions, slabbing.dim, sizes)
    placement = Placement(step, cuts, is_wide, slabbing.thorough, sizes)
    calls: list[Call] = []
    counts = []
    for each in placement.arranged():
        if isinstance(each, Sweep):
            counts.append(_count(each, cuts, slabbing, evaluate))
            calls += loop_over_slabs(each, counts[-1], placement, sizes)
        else:
            calls.append(each)
    if not counts:
        return None
    note = (
        f"Convolutions run in up to {max(counts)} chunks of "
        f"{'samples' if slabbing.dim == BATCH else 'pixels'}, "
        "which changes rounding (exact=True forbids it)."
    )
    assumptions = *step.assumptions, *sizes.relations
    cut = replace(step, calls=tuple(calls), notes=(*step.notes, note), assumptions=assumptions)
    return without_dead_calls(cut)


def _count(sweep: Sweep, cuts: Cuts, slabbing: Slabbing, evaluate: Evaluate) -> int:
    """How many slabs a loop runs, if each has a whole number of rows."""
    layouts = [ref.layout for call in sweep.calls for ref in cuts.of[call].operands]
    layouts += [value.layout for call in sweep.calls for value in cuts.of[call].results]
    needed = -(-max(evaluate(layout.numel) for layout in layouts) // slabbing.numel)
    rows = evaluate(cuts.of[sweep.sinks[-1]].rows)
    return -(-rows // -(-rows // needed))
