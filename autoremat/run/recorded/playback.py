"""Runs a plan's recomputation as autograd asks for saved tensors, in whatever order it asks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence, Set

from torch import UntypedStorage

from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import ABSENT_ENTRY, TapeSlot
from autoremat.run.recorded.orders import Order, Orders, Stage, ancestry
from autoremat.run.recorded.replay import Replayer

_NO_BACKWARD = -1


class Playback:
    """A backward pass that skips nodes, or starts again, jumps to the state planned for there.

    Whatever else is missing is made on the spot, so only memory and time depend on the program.
    """

    def __init__(
        self, program: Orders, replayer: Replayer, surprised: Callable[[], None], absent: Set[int]
    ) -> None:
        """The program may be a longer pass's, and name `absent` handles."""
        self.replayer, self._absent = replayer, absent
        self._program, self._surprised = program, surprised
        self._position = -1
        self._task = _NO_BACKWARD
        self._unopened: set[int] = set()
        self._astray = False
        """Whether what is held may differ from the plan for the present stage."""
        self._useful: set[int] | None = None
        """After a jump, the entries that can still lead to a live handle."""

    def shed(self) -> int:
        """Drop every held value, and return the bytes freed. The next handle rebuilds them."""
        held = {weakref.ref(storage): storage.nbytes() for storage in self.replayer.held.values()}
        self._astray = True
        self._drop_all_but(())
        return sum(nbytes for storage, nbytes in held.items() if storage() is None)

    def follow(self, program: Orders) -> None:
        """Change to another program of the same tape, before the backward pass starts."""
        replayer = self.replayer
        has_all = program.keep <= replayer.held.keys() | replayer.parked.keys()
        self._drop_all_but(program.keep if has_all else ())
        replayer.park(program.away)
        self._program, self._position, self._astray = program, -1, True
        self._unopened.clear()

    def open(
        self,
        handle: int,
        slot: TapeSlot,
        task: int,
        alive: Callable[[], Iterable[tuple[int, TapeSlot]]],
    ) -> UntypedStorage:
        """The storage for a handle, in a backward `task`. `alive` lists those yet to be opened."""
        position = self._program.stage_of.get(handle)
        if task == _NO_BACKWARD:
            return self.replayer.get(slot)
        if position is None:
            self._surprised()
            return self.replayer.get(slot)
        again = task != self._task and handle not in self._unopened
        if position > self._position or again or self._astray:
            self._go(position, alive)
        self._task = task
        storage = self.replayer.get(slot)
        stage = self._program.stages[position]
        if position == self._position and handle in self._unopened:
            self._unopened.remove(handle)
            if not self._unopened:
                self._release()
        if not stage.trusted and slot.read and slot.index not in stage.drops:
            return storages.copy(storage)
        return storage

    def _go(self, position: int, alive: Callable[[], Iterable[tuple[int, TapeSlot]]]) -> None:
        if self._unopened:
            self._release()
        skipped = self._program.stages[self._position + 1 : position]
        in_order = position > self._position and (
            not skipped or all(stage.handles <= self._absent for stage in skipped)
        )
        jumps, self._astray = self._astray or not in_order, True
        if jumps:
            self._jump(position, alive())
        elif skipped:
            self._pass_over(skipped)
        stage = self._program.stages[position]
        self._position, self._unopened = position, set(stage.handles)
        if stage.orders:
            self._carry_out(stage)
        if stage.fetches:
            self.replayer.fetch(stage.fetches)
        self._astray = False

    def _pass_over(self, stages: Sequence[Stage]) -> None:
        """Stages whose nodes this pass lacks may still make and drop values of the others."""
        entries, held = self.replayer.entries, self.replayer.held
        present = {index for index, entry in enumerate(entries) if entry is not ABSENT_ENTRY}
        for stage in stages:
            if not present.isdisjoint(stage.entries):
                self._carry_out(stage)
                self.replayer.drop(stage.drops)
            elif not held.keys().isdisjoint(stage.all_drops):
                self.replayer.drop(stage.all_drops)

    def _carry_out(self, stage: Stage) -> None:
        """A run of which only a part is wanted goes call by call, and so needs no new code."""
        entries, useful = self.replayer.entries, self._useful
        if useful is None and ABSENT_ENTRY not in map(entries.__getitem__, stage.entries):
            return self.replayer.carry_out(stage.runs)
        runs: list[Sequence[Order]] = []
        for run in stage.runs:
            made = [entries[order.entry] for order in run]
            wanted = [
                order
                for order, entry in zip(run, made, strict=True)
                if useful is None or order.entry in useful or entry is ABSENT_ENTRY
            ]
            is_whole = len(wanted) == len(run) and ABSENT_ENTRY not in made
            runs += [run] if is_whole else ([order] for order in wanted)
        return self.replayer.carry_out(runs)

    def _release(self) -> None:
        self._unopened.clear()
        self.replayer.drop(self._program.stages[self._position].drops)

    def _jump(self, position: int, alive: Iterable[tuple[int, TapeSlot]]) -> None:
        replayer, stage_of = self.replayer, self._program.stage_of
        ahead = [slot for handle, slot in alive if stage_of.get(handle, -1) >= position]
        self._useful = ancestry(replayer.entries, ahead, lambda s: s.index in replayer.borrowed)
        away = self._program.away_before(position)
        planned = [replayer.slots[index] for index in self._program.held_before(position) | away]
        wanted = [slot for slot in planned if slot.maker in self._useful]
        makers = ancestry(replayer.entries, wanted, replayer.has)
        sources = [slot for index in makers for slot in replayer.entries[index].reads]
        self._drop_all_but(slot.index for slot in wanted + sources)
        replayer.hold(replayer.within_reach(wanted), away)
        self._drop_all_but(slot.index for slot in wanted)

    def _drop_all_but(self, slots: Iterable[int]) -> None:
        self.replayer.drop(self.replayer.held.keys() - slots)
