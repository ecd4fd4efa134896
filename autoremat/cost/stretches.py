"""The cost of a `Stretch`, from the kernels inside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from autoremat.compat._torch import OpOverload
from autoremat.cost.costs import Cost, Costs
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Call, Value
from autoremat.ir.operators import traits_of
from autoremat.ir.step import Stretch


def kernels_inside(stretches: Iterable[Stretch]) -> dict[Call, Kernel]:
    """Those of their calls that do no more than compute, and so may be measured."""
    calls = (call for each in stretches for call, _ in each.calls)
    operators = (call for call in calls if isinstance(call.func, OpOverload))
    return {call: Kernel.of(call) for call in operators if not traits_of(call.func).effects}


def stretch_cost(
    stretch: Stretch, makes: Iterable[Value], kernels: Mapping[Call, Kernel], costs: Costs
) -> Cost:
    """Its workspace is the most that it holds, beyond the values that it `makes`."""
    seconds, flops, peak_bytes = 0.0, 0, 0
    for call, level in stretch.calls:
        if call in kernels:
            cost = costs[kernels[call]]
            seconds, flops = seconds + cost.seconds, flops + cost.flops
            level += cost.workspace_bytes + sum(cost.surplus_bytes)
        peak_bytes = max(peak_bytes, level)
    temporary_bytes = max(0, peak_bytes - sum(value.nbytes for value in makes))
    return Cost(seconds, costs.allocated_bytes(temporary_bytes + stretch.guessed_bytes), flops)
