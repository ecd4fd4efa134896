"""Matches a running forward pass with a longer known one, as if stretches of that were left out.

A loop of fewer rounds, a dropped layer and an idle expert all look like that.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from autoremat.capture.tape.entries import Entry, TapeSlot, Token
from autoremat.run.recorded.fit import Fit

_MOST_GAPS = 16
_CONTEXT = 32  # calls to compare before a gap's two ends, which are alike if it is whole rounds


class Omission(NamedTuple):
    """A stretch of the known pass that this one leaves out, in the known pass's numbering."""

    entries: range
    slots: range


class Alignment:
    """Translates this pass's numbers for calls and slots into those of a known `fit`."""

    def __init__(self, fit: Fit, position: int) -> None:
        """The first `position` calls of both passes are the same."""
        self.fit, self.position = fit, position
        self.gaps: list[Omission] = []
        self.stand_ins: set[TapeSlot] = set()
        """The slots read where the known pass read one from a gap, such as a loop's last state."""
        self._entry_starts: list[int] = []
        self._slot_starts: list[int] = []
        self._entry_shifts, self._slot_shifts = [0], [0]

    def entry_index(self, index: int) -> int:
        return index + self._entry_shifts[bisect_right(self._entry_starts, index)]

    def slot_index(self, index: int) -> int:
        return index + self._slot_shifts[bisect_right(self._slot_starts, index)]

    def advance(self, entry: Entry, earlier: Sequence[Token]) -> bool:
        """Match the next call, which follows the `earlier` ones. False if there is no match."""
        tokens = self.fit.step.tokens
        found = self._stand_ins(entry, self.position, self.position)
        if found is None and len(self.gaps) < _MOST_GAPS:
            later = range(self.position + 1, len(tokens))
            alike = [at for at in later if tokens[at][0] is entry.call.func]
            for at in sorted(alike, key=lambda at: -_shared_context(tokens, at, earlier)):
                if (found := self._stand_ins(entry, self.position, at)) is not None:
                    self.skip_to(at)
                    break
        self.position += 1
        self.stand_ins.update(found or ())
        return found is not None

    def skip_to(self, stop: int) -> None:
        """Leave out the known calls from the present one up to `stop`."""
        firsts = self.fit.step.first_slots
        if stop > self.position:
            gap = Omission(range(self.position, stop), range(firsts[self.position], firsts[stop]))
            self.gaps.append(gap)
            self._entry_starts.append(gap.entries.start - self._entry_shifts[-1])
            self._slot_starts.append(gap.slots.start - self._slot_shifts[-1])
            self._entry_shifts.append(self._entry_shifts[-1] + len(gap.entries))
            self._slot_shifts.append(self._slot_shifts[-1] + len(gap.slots))
            self.position = stop

    def may_stand_in(self, slot: TapeSlot, known: int, skipped: range = range(0)) -> bool:
        """Whether `slot` can take the place of a known one that this pass has not made."""
        absent = known in skipped or any(known in gap.slots for gap in self.gaps)
        return absent and not slot.external and slot.nbytes <= self.fit.sizes[known]

    def _stand_ins(self, entry: Entry, start: int, at: int) -> list[TapeSlot] | None:
        """The operands of `entry` that replace skipped values, if it can be the known call `at`.

        The known calls from `start` up to `at` would be left out. None if the calls differ.
        """
        step = self.fit.step
        if at >= len(step.tokens) or step.tokens[at][0] is not entry.call.func:
            return None
        skipped, known = range(step.first_slots[start], step.first_slots[at]), step.tokens[at][1]
        indices = (self.slot_index(slot.index) for slot in entry.reads)
        reads = [index + len(skipped) * (index >= skipped.start) for index in indices]
        if len(reads) != len(known):  # as when a loop's results are stacked
            return [] if set(reads) < set(known) else None
        pairs = [(slot, k) for slot, i, k in zip(entry.reads, reads, known, strict=True) if i != k]
        if all(self.may_stand_in(slot, index, skipped) for slot, index in pairs):
            return [slot for slot, _ in pairs]
        return None


def _shared_context(tokens: Sequence[Token], at: int, earlier: Sequence[Token]) -> int:
    """How many of the operators before the known call `at` are the last of the `earlier` ones."""
    most = min(_CONTEXT, at, len(earlier))
    unlike = (n for n in range(most) if tokens[at - 1 - n][0] is not earlier[-1 - n][0])
    return next(unlike, most)
