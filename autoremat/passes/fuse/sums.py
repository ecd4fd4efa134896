"""Moves the calls that make the gradients of biases, so that fewer kernels cover them.

On CUDA such a gradient is a sum and, under autocast, a cast. Both results are tiny, so running them
early costs no memory.
"""

from __future__ import annotations

from collections import defaultdict

import torch

from autoremat.ir.calls import Call, Value
from autoremat.ir.externals import SMALL_BYTES
from autoremat.ir.inplace import overwritable
from autoremat.ir.step import Step
from autoremat.passes.fuse.operators import gains_alone, is_fusible

aten = torch.ops.aten


def is_bias_gradient(call: Call) -> bool:
    """Whether it is a sum with a small result, which gets a kernel of Inductor's."""
    if call.func is not aten.sum.dim_IntList or not gains_alone(call):
        return False
    nbytes = call.makes[0].nbytes
    return isinstance(nbytes, int) and nbytes <= SMALL_BYTES


def bias_gradients(step: Step) -> set[Value]:
    return {call.makes[0] for call in step.calls if is_bias_gradient(call)}


def with_sums_together(step: Step) -> Step:
    """Put each cast behind its sum, and the sums over the results of one call behind the first.

    The latter are those of query, key and value, whose gradients attention makes at once. A sum
    over a fused kernel's result goes behind that kernel, and so becomes a part of it.
    """
    makers = {value: call for call in step.calls for value in call.makes}
    sums, firsts = bias_gradients(step), dict[Call, Call]()
    followers: dict[Call, list[Call]] = defaultdict(list)
    for call in step.calls:
        if is_bias_gradient(call) and (maker := makers.get(call.reads[0])) and not maker.forward:
            joins = is_fusible(maker) and not overwritable(maker)
            if (first := firsts.setdefault(maker, maker if joins else call)) is not call:
                followers[first].append(call)
        elif call.func is aten._to_copy.default and call.reads[0] in sums:
            followers[makers[call.reads[0]]].append(call)

    def with_followers(call: Call) -> list[Call]:
        return [call, *(x for follower in followers[call] for x in with_followers(follower))]

    moved = {call for calls in followers.values() for call in calls}
    return step.with_calls(x for c in step.calls if c not in moved for x in with_followers(c))
