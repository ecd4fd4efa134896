"""How long eager keeps each storage of a traced step, which gives the unplanned peak."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from autoremat.ir.calls import Call, Value
from autoremat.ir.step import Step


@dataclass(frozen=True)
class Lifetimes:
    """When eager frees each storage of a step, counted in calls."""

    freed_at: Mapping[Value, int]
    """For each storage that dies, its last version and how many calls came before its death."""
    dropped: Mapping[Value, range]
    """For each value that the model's own checkpoints drop, the calls that run without it."""
    completed_at: Mapping[int, int] = field(default_factory=dict)
    """For each input, how many calls come before autograd hands over its gradient."""

    @classmethod
    def of(
        cls,
        step: Step,
        freed_at: Mapping[Value, int],
        checkpoints: Sequence[range],
        completed_at: Mapping[int, int],
    ) -> Lifetimes:
        last_forward_read = {v: at for at, c in enumerate(step.calls) if c.forward for v in c.reads}
        backward = reversed([(at, c) for at, c in enumerate(step.calls) if not c.forward])
        first_backward_read = {value: at for at, call in backward for value in call.reads}
        dropped: dict[Value, range] = {}
        for span in checkpoints:
            made = (v for at in span for v in step.calls[at].makes if v in first_backward_read)
            inside = [v for v in made if last_forward_read.get(v, -1) < span.stop and v in freed_at]
            rebuilt_at = min(map(first_backward_read.__getitem__, inside), default=0)
            dropped |= dict.fromkeys(inside, range(span.stop, rebuilt_at))
        return cls(freed_at, dropped, completed_at)

    def releasing(self, step: Step) -> Lifetimes:
        """With the step's released gradients freed, once nothing else needs their storages."""
        last_read = {value: at + 1 for at, call in enumerate(step.calls) for value in call.reads}
        kept = {ref.value for index, ref in step.gradients.items() if index not in step.released}
        freed_at: dict[Value, int] = {}
        for index in step.released:
            if (value := step.gradients[index].value) not in kept:
                ends = self.completed_at[index], last_read.get(value, 0), freed_at.get(value, 0)
                freed_at[value] = max(ends)
        return replace(self, freed_at={**self.freed_at, **freed_at})

    def held_bytes(self, calls: Sequence[Call], nbytes: Callable[[Value], int]) -> list[int]:
        """What is held while each call runs."""
        change = [sum(nbytes(v) for v in call.outputs if v is not None) for call in calls]
        change.append(0)
        for value, position in self.freed_at.items():
            change[position] -= 0 if value.external else nbytes(value)
        for value, absence in self.dropped.items():
            change[absence.start] -= nbytes(value)
            change[absence.stop] += nbytes(value)
        return list(accumulate(change[:-1]))
