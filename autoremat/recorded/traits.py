"""How the tape treats each operator."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from autoremat._torch import OpOverload, has_effects, is_composite
from autoremat.capture import operators

aten = torch.ops.aten

# These read only the layout of their first argument.
_LIKE = operators.ALLOCATES_LIKE | {aten.rand_like.default, aten.randn_like.default}

# Collectives write to their arguments without saying so, and may do it after they return.
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "symm_mem", "_dtensor"}


@dataclass(frozen=True, slots=True)
class Traits:
    silent: bool
    """Leaves nothing on the tape: a view, or a question about a tensor's metadata."""
    decomposed: bool
    """Declared as a view, but it may copy, so the operators behind it are recorded."""
    writes: bool
    like: bool
    collective: bool
    effects: bool
    """Does more than compute its results, so it never runs a second time."""
    sized_by_data: bool
    """Is not run again either, since a replay that rounds differently could give another size."""
    may_draw: bool
    """Also true of every extension, which need not declare that it uses a generator."""


@functools.cache
def traits_of(func: OpOverload) -> Traits:
    tags, view = func.tags, operators.is_view(func) and func is not aten.lift_fresh.default
    collective = func.namespace in _COLLECTIVES
    # Indexing is tagged too, for its masks, but it is too common to leave out.
    sized_by_data = torch.Tag.dynamic_output_shape in tags and func.overloadpacket is not aten.index
    return Traits(
        silent=view or func.namespace in ("prim", "profiler") or func is aten.record_stream.default,
        decomposed=view and is_composite(func),
        writes=collective or operators.may_write(func),
        like=func in _LIKE,
        collective=collective,
        sized_by_data=sized_by_data,
        effects=collective
        or has_effects(func)
        or func.overloadpacket in (aten.lift_fresh, aten.set_),
        may_draw=torch.Tag.nondeterministic_seeded in tags or func.namespace != "aten",
    )
