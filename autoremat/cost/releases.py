"""How long a step holds the gradients that a hook frees, as an optimizer in the backward pass does.

Such a hook also updates the weight. So a gradient is handed over only when no schedule can need its
weight again, whatever it recomputes.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from autoremat.ir.calls import Call, Value
from autoremat.ir.step import Step


def releases(step: Step) -> dict[Call, list[Value]]:
    """The gradients that a hook frees, grouped by the call after which they are handed over."""
    if not step.released:
        return {}
    needed_until = _needed_until(step)
    made_at = {value: at for at, call in enumerate(step.calls) for value in call.makes}
    found = defaultdict(list)
    for index in sorted(step.released):
        gradient = step.gradients[index].value
        last = max(made_at[gradient], needed_until[gradient], needed_until[step.inputs[index]])
        found[step.calls[last]].append(gradient)
    return found


def _needed_until(step: Step) -> dict[Any, int]:
    """For each value, the last call that reads it, or reads what could be recomputed from it."""
    last: dict[Any, int] = defaultdict(int)
    for at, call in reversed(list(enumerate(step.calls))):
        until = max([at, *(last[value] for value in call.makes)]) if call.forward else at
        for value in call.reads:
            last[value] = max(last[value], until)
    return last
