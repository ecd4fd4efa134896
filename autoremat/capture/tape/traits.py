"""How the tape treats each operator."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from autoremat.compat._torch import OpOverload, has_effects, is_composite
from autoremat.ir import operators
from autoremat.ir.calls import Call

aten = torch.ops.aten

# These read only the layout of their first argument.
_LIKE = operators.ALLOCATES_LIKE | {aten.rand_like.default, aten.randn_like.default}

# `set_` only points a tensor at another storage, as cuDNN does for an RNN's flat weights.
_NO_DATA = {aten.record_stream, aten.set_}

# These draw their dropout from a buffer of the library's own, which no generator restores.
_RNNS = {aten._cudnn_rnn.default, aten.miopen_rnn.default}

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


def draws_for_good(call: Call) -> bool:
    """Whether a call draws random numbers that it could not be given again."""
    return call.func in _RNNS and all(operators.argument(call, x) for x in ("dropout", "train"))


@functools.cache
def traits_of(func: OpOverload) -> Traits:
    tags, view = func.tags, operators.is_view(func) and func is not aten.lift_fresh.default
    collective = func.namespace in _COLLECTIVES
    # Indexing is tagged too, for its masks, but it is too common to leave out.
    sized_by_data = torch.Tag.dynamic_output_shape in tags and func.overloadpacket is not aten.index
    seeded = torch.Tag.nondeterministic_seeded in tags or func in _RNNS
    return Traits(
        silent=view or func.namespace in ("prim", "profiler") or func.overloadpacket in _NO_DATA,
        decomposed=view and is_composite(func),
        writes=collective or operators.may_write(func),
        like=func in _LIKE,
        collective=collective,
        sized_by_data=sized_by_data,
        effects=collective or has_effects(func) or func.overloadpacket is aten.lift_fresh,
        may_draw=seeded or func.namespace != "aten",
    )
