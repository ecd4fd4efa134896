"""How long eager keeps each storage of a traced step, which gives the unplanned peak."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from autoremat.capture.ir import Call, Value
from autoremat.capture.step import Step


@dataclass(frozen=True)
class Lifetimes:
    freed_at: Mapping[Value, int]
    """For each storage that dies, its last version and how many calls came before its death."""
    dropped: Mapping[Value, range]
    """The calls during which the model's own checkpoints do without a value."""

    @classmethod
    def of(
        cls, step: Step, freed_at: Mapping[Value, int], checkpoints: Sequence[range]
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
        return cls(freed_at, dropped)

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
