"""From a tape and its survey to the solver's `Problem`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from autoremat.capture.tape import sharding
from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.compat._torch import OpOverload
from autoremat.cost.costs import Cost, Costs
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Call, Value
from autoremat.ir.operators import traits_of
from autoremat.run.recorded.ending import Ending
from autoremat.run.recorded.sources import Sources
from autoremat.run.recorded.survey import Survey
from autoremat.solve.problem import Op, Problem

_FREE = Cost(0.0, 0, 0)


def kernels_of(calls: Iterable[Call]) -> dict[Call, Kernel]:
    """Those of the calls that do no more than compute, and so may be measured."""
    operators = (call for call in calls if isinstance(call.func, OpOverload))
    return {call: Kernel.of(call) for call in operators if not traits_of(call.func).effects}


def workspace_bytes(work: Work, kernels: Mapping[Call, Kernel], costs: Costs) -> int:
    """The most that a stretch of the backward pass holds, beyond what it leaves behind."""
    peak_bytes = 0
    for call, level in work.calls:
        cost = costs[kernels[call]] if call in kernels else _FREE
        peak_bytes = max(peak_bytes, level + cost.workspace_bytes + sum(cost.surplus_bytes))
    temporary_bytes = max(0, peak_bytes - sum(value.nbytes for value in work.makes))
    return costs.allocated_bytes(temporary_bytes + work.guessed_bytes) + work.copied_bytes


class TapeLowering:
    """An op stands for an entry, a `Work`, or a moment until which something is held."""

    def __init__(
        self, tape: Tape, ending: Ending, survey: Survey, sources: Sources, costs: Costs
    ) -> None:
        self.tape, self.ending, self.survey, self.sources = tape, ending, survey, sources
        self.costs = costs
        self.standing_bytes = sharding.reserved_bytes(ending.units) + survey.foreign.state_bytes
        """Held throughout the step by other libraries."""
        self._opening = sharding.opening_bytes(ending.units)
        self.values: list[Value] = [slot for slot in tape.slots if not slot.external]
        self.values += [value for work in survey.works for value in work.makes]
        self.entry_of: dict[int, int] = {}
        self.work_of: dict[int, Work] = {}
        """Both by op, and filled by `problem`."""
        self._ids = {value: index for index, value in enumerate(self.values)}
        calls = [entry.call for entry in tape.entries if entry.measurable]
        recorded = set(tape.calls)
        calls += [call for work in survey.works for call, _ in work.calls if call not in recorded]
        self.kernels = kernels_of(calls)

    def measure(self, limit_bytes: float) -> int:
        """Measure the kernels that are new and fit in `limit_bytes`. Returns what that took."""
        return self.costs.measure(self.kernels.values(), limit_bytes)

    def problem(self, eager: bool = False) -> Problem:
        """The step as a pass runs it, or with `eager` as plain autograd does."""
        ending, slots = self.ending, self.tape.slots
        ops = list(self._forward())
        to_the_turn = ending.casts | ending.dropped if eager else ending.until_return
        last = self._hold(True, to_the_turn | ending.upcast)
        upcast_bytes = self._bytes(slots[index] for index in ending.upcast)
        ops.append(replace(last, workspace_bytes=upcast_bytes))  # and as much again is reserved
        held = self._saved_to_the_end() if eager else self._pins_by_work()
        for work in self.survey.works:
            self.work_of[len(ops)] = work
            ops.append(self._backward(work, held.get(work, ()), eager))
        read = {value for work in self.survey.works for value in work.reads}
        unread = [index for index in ending.withheld if slots[index] not in read]
        ops.append(self._hold(False, [*held.get(None, ()), *unread]))

        results = self._slots(ending.results | ending.loose if eager else ending.results)
        gradients = [self._ids[value] for value in self.survey.results if value in self._ids]
        copied_bytes = (
            self._bytes(slots[i] for i in self.reserved_slots) + self.sources.summed_bytes
        )
        return Problem(
            tensor_bytes=tuple(self.costs.allocated_bytes(value.nbytes) for value in self.values),
            ops=tuple(ops),
            results=tuple(dict.fromkeys((*results, *gradients))),
            reserved_bytes=self.standing_bytes + (0 if eager else copied_bytes),
            reruns_from=sum(op.forward for op in ops),  # the user's own Python runs those
        )

    @property
    def reserved_slots(self) -> list[int]:
        """The slots of which one more copy is held than the ops account for."""
        overwritten = (slot.index for slot in self.tape.copies)
        return [*self.sources.copied, *overwritten, *self.ending.loose, *self.ending.upcast]

    def _forward(self) -> Iterator[Op]:
        dying, count = self._held_by_python(), 0
        for index, entry in enumerate(self.tape.entries):
            self.entry_of[count] = index
            yield self._entry(index, entry)
            count += 1
            if index in dying:
                yield self._hold(True, dying[index], entry.call.module)
                count += 1

    def _held_by_python(self) -> dict[int, list[int]]:
        """The slots that outlive their last use, by the last entry that they live through."""
        entries = enumerate(self.tape.entries)
        last_use = {slot: i for i, entry in entries for slot in entry.reads + entry.makes}
        dying = defaultdict(list)
        for slot, used in last_use.items():
            end = self.tape.freed_at.get(slot, 0) - 1
            if end > used and not slot.external and slot.successor is None:
                dying[end].append(slot.index)
        return dying

    def _entry(self, index: int, entry: Entry) -> Op:
        call, cost = entry.call, self._cost(entry.call)
        buffer_bytes, last = self._opening
        overwritten = [old for old, _ in call.writes if not old.external]
        return Op(
            name=call.func.__name__,
            module=call.module,
            forward=True,
            inputs=self._tensors([*entry.reads, *overwritten]),
            outputs=self._tensors(entry.makes),
            seconds=cost.seconds,
            workspace_bytes=cost.workspace_bytes + (buffer_bytes if index <= last else 0),
            flops=cost.flops,
            recomputable=index not in self.sources.barred,
            overwrites=self._tensors(overwritten[:1]),
            source=call.source,
        )

    def _backward(self, work: Work, held: Iterable[int], eager: bool) -> Op:
        costs = [self._cost(call) for call, _ in work.calls]
        temporary_bytes = workspace_bytes(work, self.kernels, self.costs)
        saved = [self.ending.saved[handle] for handle in work.handles]
        return Op(
            name=work.name,
            module=work.module,
            forward=False,
            inputs=self._slots([*saved, *held]) + self._tensors(work.reads),
            outputs=self._tensors(work.makes),
            seconds=sum(cost.seconds for cost in costs),
            workspace_bytes=temporary_bytes - (work.copied_bytes if eager else 0),
            flops=sum(cost.flops for cost in costs),
            recomputable=False,
        )

    def _hold(self, forward: bool, slots: Iterable[int | None], module: str = "") -> Op:
        return Op("del", module, forward, self._slots(slots), (), 0.0, recomputable=False)

    def _pins_by_work(self) -> dict[Work | None, list[int]]:
        """The values that cannot be recomputed, by the last work that may need them.

        Each is held until autograd has opened the first handle that depends on it, and all that
        were saved after that one. None stands for the end of the step.
        """
        works: list[Work | None] = [*self.survey.works, None]
        opened = {h: i for i, work in enumerate(self.survey.works) for h in work.handles}
        last, end = {}, 0
        for handle, slot in reversed(list(enumerate(self.ending.saved))):
            if slot is not None:
                end = last[handle] = max(end, opened.get(handle, len(works) - 1))
        held = defaultdict(list)
        for index, first in self.sources.pins.items():
            held[works[last[first]]].append(index)
        return held

    def _saved_to_the_end(self) -> dict[Work | None, list[int]]:
        opened = {handle for work in self.survey.works for handle in work.handles}
        saved = enumerate(self.ending.saved)
        return {None: [slot for h, slot in saved if slot is not None and h not in opened]}

    def _cost(self, call: Call) -> Cost:
        return self.costs[self.kernels[call]] if call in self.kernels else _FREE

    def _slots(self, indices: Iterable[int | None]) -> tuple[int, ...]:
        return self._tensors(self.tape.slots[index] for index in indices if index is not None)

    def _tensors(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._ids[value] for value in values if not value.external))

    def _bytes(self, slots: Iterable[TapeSlot]) -> int:
        return sum(self.costs.allocated_bytes(slot.nbytes) for slot in slots)
