"""Decides what a forward pass keeps, before it is known how the pass will end."""

from __future__ import annotations

from collections.abc import Sequence

from autoremat.capture.tape.entries import Entry, TapeSlot, Token
from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.meter import allocation_bytes
from autoremat.capture.tape.origin import Origins
from autoremat.capture.tape.storages import result_bytes
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import OpOverload
from autoremat.run.recorded.steps import MOST_GROWTH_AT_THE_FLOOR, Fit


class Guide:
    """Keeps what a known step keeps, for as long as the pass looks like it and there is room.

    A pass that looks like none keeps nothing. A wrong guess costs time only, because what is
    missing is made again when the forward pass ends.
    """

    def __init__(
        self, model: object, inputs: Inputs, fits: Sequence[Fit], room_bytes: int | None
    ) -> None:
        self._model, self._inputs, self._room_bytes = model, inputs, room_bytes
        self._fits = list(fits)
        """Those not ruled out yet, likeliest first."""
        self._fit: Fit | None = None
        self._tokens: list[Token] = []
        self._origins: Origins | None = None
        self._resized, self._growth = False, 1.0
        self._outgrown = False
        """Whether the budget is "min", and the fit's floor is that of smaller inputs."""
        self.freed_at: dict[TapeSlot, int] = {}
        """When the slots that were kept would have died otherwise."""

    def before(self, tape: Tape, entry: Entry) -> None:
        position, fit = len(self._tokens), self._fit
        self._tokens.append(entry.token)
        if fit is None or fit.step.tokens[position : position + 1] != [entry.token]:
            fit = self._fit = self._next_fit()
        call = entry.call
        if fit is None:
            tape.kept.clear()
            self._origins = self._origins or Origins(self._model)
            call.module, call.source = self._origins.here()
            return
        call.module, call.source = fit.step.labels[position]
        if self._room_bytes is not None and tape.kept:
            self._make_room(tape, entry, fit, self._room_bytes)

    def keeps(self, slot: TapeSlot) -> bool:
        fit, index = self._fit, slot.index
        if fit is None or index >= len(fit.sizes) or self._outgrown:
            return False
        self._resized |= slot.nbytes > fit.sizes[index]
        if index not in fit.keep:
            return False
        self.freed_at[slot] = fit.step.freed_at.get(index, 0)
        return True

    def _next_fit(self) -> Fit | None:
        while self._fits:
            fit = self._fits.pop(0)
            if fit.step.tokens[: len(self._tokens)] == self._tokens:
                self._resized |= fit.inputs.sizes != self._inputs.sizes
                self._growth = max(1.0, self._inputs.growth(fit.inputs))
                grown = self._inputs.growth(fit.step.inputs) > MOST_GROWTH_AT_THE_FLOOR
                self._outgrown = grown and self._room_bytes is None
                return fit
        return None

    def _make_room(self, tape: Tape, entry: Entry, fit: Fit, room_bytes: int) -> None:
        """Drop the latest values, which are the cheapest to make again, until the call fits."""
        position = len(self._tokens) - 1
        need_bytes = fit.needs_bytes[position]
        if self._resized and position in fit.step.unscalable:
            measured_bytes = allocation_bytes(
                entry.call, fit.step.costs, room_bytes - tape.live_bytes
            )
            need_bytes = fit.step.standing_bytes + (measured_bytes or room_bytes)
        elif self._resized:
            operands = [s.nbytes / (_size(fit, s) or 1) for s in entry.reads]
            bound = max([self._growth, *operands]) ** 2  # as for an outer product
            if tape.live_bytes + need_bytes * bound <= room_bytes:
                return
            need_bytes = int(
                need_bytes * (_result_growth(entry, fit.made_bytes[position]) or bound)
            )
        while tape.kept and tape.live_bytes + need_bytes > room_bytes:
            tape.kept.popitem()


def _size(fit: Fit, slot: TapeSlot) -> int:
    return fit.sizes[slot.index] if slot.index < len(fit.sizes) else slot.nbytes


def _result_growth(entry: Entry, known_bytes: int) -> float | None:
    """How much larger than before the call's results will be, if that can be told."""
    call = entry.call
    if not isinstance(call.func, OpOverload):
        return None
    made_bytes = result_bytes(call.func, call.args, call.kwargs)
    return None if made_bytes is None else max(1.0, made_bytes / max(1, known_bytes))
