"""Decides what a forward pass keeps, before it is known how the pass will end."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from autoremat.capture.tape.entries import Entry, TapeSlot, Token
from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.origin import Origins
from autoremat.capture.tape.storages import result_bytes
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import OpOverload
from autoremat.cost.kernel import Kernel
from autoremat.run.recorded.alignment import Alignment
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.outbox import Outbox
from autoremat.run.recorded.outline import MOST_GROWTH_AT_THE_FLOOR


class KeepPolicy:
    """Keeps the values that a cached plan keeps, while the pass makes that plan's calls.

    It drops some if the budget is short, and keeps nothing once the pass matches no plan. A wrong
    guess costs time only, because what is missing is recomputed when the forward pass ends.
    """

    def __init__(
        self, model: object, inputs: Inputs, fits: Sequence[Fit], room_bytes: int | None
    ) -> None:
        self._model, self._inputs, self._room_bytes = model, inputs, room_bytes
        self._fits = list(fits)
        """The cached plans that this pass may still match, likeliest first."""
        self._fit: Fit | None = None
        self._alignment: Alignment | None = None
        self._tokens: list[Token] = []
        self._origins: Origins | None = None
        self._resized, self._growth = False, 1.0
        self._grown = False
        """Whether any input or result has been larger than the fit's."""
        self._largest_bytes, self._outbox = 0, Outbox()
        self._outgrown = False
        """Whether the budget is "min", and the fit's floor is that of smaller inputs."""
        self.freed_at: dict[TapeSlot, int] = {}
        """When the slots that were kept would have died otherwise."""

    def before(self, tape: Tape, entry: Entry) -> None:
        position = self._match(entry)
        call, fit = entry.call, self._fit
        if self._outbox.due:
            self._outbox.before(tape, entry, position)
        if fit is None:
            self.finish_copies(tape)
            tape.kept.clear()
            self._origins = self._origins or Origins(self._model)
            call.module, call.source = self._origins.here()
            return
        call.module, call.source = fit.step.labels[position]
        if self._alignment and not self._alignment.stand_ins.isdisjoint(entry.reads):
            tape.keep(self._alignment.stand_ins.intersection(entry.reads))
        if not tape.kept:
            return
        need_bytes = fit.needs_bytes[position]
        if (room_bytes := self._room_bytes) is None:
            need_bytes = int((need_bytes - fit.step.standing_bytes) * self._growth)
            tape.foreseen_bytes = max(tape.foreseen_bytes, tape.live_bytes + need_bytes)
            return
        if self._grown or (self._resized and position in fit.step.unscalable):
            need_bytes = self._resized_need(entry, position, fit, room_bytes - tape.live_bytes)
        while tape.live_bytes + need_bytes > room_bytes and tape.kept:
            if self._outbox.due:
                self.finish_copies(tape)
            else:
                tape.kept.popitem()  # the latest values are the cheapest to make again

    def keeps(self, slot: TapeSlot) -> bool:
        fit, index = self._fit, self._index(slot) if self._alignment else slot.index
        if fit is None or index >= len(fit.sizes) or self._outgrown:
            return False
        if slot.nbytes > self._largest_bytes:
            self._largest_bytes = slot.nbytes
            fit = self._fit = self._nearest(fit, index, slot.nbytes)
        if slot.nbytes > fit.sizes[index]:
            self._resized = self._grown = True
        if index not in fit.keep:
            return False
        if index in fit.departures:
            self._outbox.due[slot] = fit.departures[index]
        self.freed_at[slot] = fit.step.freed_at.get(index, 0)
        return True

    def finish_copies(self, tape: Tape) -> None:
        self._outbox.finish(tape)

    def alignment(self) -> Alignment | None:
        """Once the pass has ended, how it is a known one with gaps, if it is."""
        fit, count = self._fit, len(self._tokens)
        if fit is None or any(x.step.tokens == self._tokens for x in (fit, *self._fits)):
            return None
        alignment = self._alignment or Alignment(fit, count)
        alignment.skip_to(len(fit.step.tokens))
        return alignment

    def _match(self, entry: Entry) -> int:
        """Find a fit that has this call next, or after a gap. Returns the call's place in it."""
        position, fit, earlier = len(self._tokens), self._fit, self._tokens
        if self._alignment is None:
            earlier.append(entry.token)
            known = fit.step.tokens if fit else ()
            if position < len(known) and known[position] == entry.token:
                entry.token = earlier[-1] = known[position]  # fewer objects for the collector
                return position
            self._fit = self._next_fit()
            if self._fit is not None or fit is None:
                return position
            earlier.pop()
            self._alignment = Alignment(fit, position)
        alignment = self._alignment
        matches = alignment.advance(entry, earlier)
        self._fit, self._alignment = (fit, alignment) if matches else (None, None)
        earlier.append(entry.token)
        return alignment.position - 1

    def _nearest(self, fit: Fit, index: int, nbytes: int) -> Fit:
        """Of the plans for the same calls, the one in which this slot's size is closest.

        A model that resizes its inputs, as a detector does, has sizes that theirs do not tell.
        """
        if nbytes == fit.sizes[index] or self._alignment or self._room_bytes is None:
            return fit
        alike = [x for x in self._fits if x.step is fit.step and x.portion == fit.portion]
        nearest = min([fit, *alike], key=lambda x: abs(x.sizes[index] - nbytes))
        if nearest is not fit:
            self._fits[self._fits.index(nearest)], self._resized = fit, True
        return nearest

    def _index(self, slot: TapeSlot) -> int:
        return slot.index if self._alignment is None else self._alignment.slot_index(slot.index)

    def _next_fit(self) -> Fit | None:
        while self._fits:
            fit = self._fits.pop(0)
            if fit.step.tokens[: len(self._tokens)] == self._tokens:
                self._resized |= fit.inputs.sizes != self._inputs.sizes
                self._growth = self._inputs.growth(fit.inputs)
                self._grown |= self._growth > 1
                grown = self._inputs.growth(fit.step.inputs) > MOST_GROWTH_AT_THE_FLOOR
                self._outgrown = grown and self._room_bytes is None
                return fit
        return None

    def _resized_need(self, entry: Entry, position: int, fit: Fit, free_bytes: int) -> int:
        """What a call is about to allocate, in a pass whose sizes are not the plan's."""
        need_bytes = fit.needs_bytes[position]
        if position in fit.step.unscalable:
            measured_bytes = fit.step.workspaces.allocation_bytes(position, entry.call, free_bytes)
            return fit.step.standing_bytes + (measured_bytes or self._room_bytes or 0)
        growth = max(1.0, self._growth)
        for slot in entry.reads:
            if (index := self._index(slot)) < len(fit.sizes) and slot.nbytes > fit.sizes[index]:
                growth = max(growth, slot.nbytes / (fit.sizes[index] or 1))
        bound = growth**2  # as for an outer product
        if need_bytes * bound > free_bytes:
            bound = _result_growth(entry, fit.made_bytes[position]) or bound
        return int(need_bytes * bound)


def _result_growth(entry: Entry, known_bytes: int) -> float | None:
    """How much larger than before the call's results will be, if that can be told."""
    call = entry.call
    if not isinstance(call.func, OpOverload):
        return None
    made_bytes = _result_bytes(Kernel.of(call))
    return None if made_bytes is None else max(1.0, made_bytes / max(1, known_bytes))


@functools.lru_cache(maxsize=1024)
def _result_bytes(kernel: Kernel) -> int | None:
    return result_bytes(kernel.func, kernel.args, dict(kernel.kwargs))
