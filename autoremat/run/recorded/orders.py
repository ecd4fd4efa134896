"""A recorded step's schedule as orders: run this entry of the tape, keep or drop those slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from torch import fx

from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.codegen.replays import Order, Replay
from autoremat.codegen.source import source_of
from autoremat.errors import module_phrase
from autoremat.support.walk import reached

_LONGEST_RUN = 64  # so that stages which begin alike share their code


@dataclass(frozen=True)
class Stage:
    """What happens around one autograd node that saved something."""

    orders: tuple[Order, ...]
    handles: frozenset[int]
    drops: tuple[int, ...]
    """The slots that nothing needs after this node."""
    trusted: bool
    """Whether the node is known not to write to what it saved."""
    fetches: tuple[int, ...] = ()
    """The slots that start their way back from the host after the orders."""

    @cached_property
    def runs(self) -> list[list[Order]]:
        """Its orders, in groups that each become one generated function."""
        runs: list[list[Order]] = []
        for order in self.orders:
            if not runs or order.fetches or len(runs[-1]) == _LONGEST_RUN:
                runs.append([])
            runs[-1].append(order)
        return runs

    @cached_property
    def entries(self) -> list[int]:
        return [order.entry for order in self.orders]

    @cached_property
    def all_drops(self) -> list[int]:
        """The slots that its orders drop, and its own."""
        return [*(slot for order in self.orders for slot in order.drops), *self.drops]


@dataclass(frozen=True)
class Orders:
    """A schedule, as a pass carries it out."""

    keep: frozenset[int]
    """The slots to hold when the forward pass returns."""
    stages: tuple[Stage, ...]
    stage_of: dict[int, int]
    """For each handle that the backward pass is expected to open."""
    away: frozenset[int] = frozenset()
    """The slots among `keep` that wait on the host."""

    def fetching(self, slots: dict[int, int]) -> Orders:
        """These orders with `slots` on the host.

        Each comes with the number of orders and stages that are done before it is fetched.
        """
        due: dict[int, tuple[int, ...]] = defaultdict(tuple)
        for slot, done in slots.items():
            due[done] += (slot,)
        counter, stages = count(), []
        for stage in self.stages:
            orders = tuple(order._replace(fetches=due[next(counter)]) for order in stage.orders)
            stages.append(replace(stage, orders=orders, fetches=due[next(counter)]))
        return replace(self, stages=tuple(stages), away=frozenset(slots))

    def away_before(self, position: int) -> set[int]:
        """The slots that are still on the host when the stage at `position` begins."""
        away = set(self.away)
        for stage in self.stages[:position] if away else ():
            away.difference_update(stage.fetches, *(order.fetches for order in stage.orders))
        return away

    def held_before(self, position: int) -> set[int]:
        """The slots that are held when the stage at `position` begins."""
        held = set(self.keep)
        for stage in self.stages[:position]:
            for order in stage.orders:
                held.difference_update(order.drops)
                held.update(order.keeps)
            held.difference_update(stage.drops)
        return held - self.away_before(position)


def listing(program: Orders, entries: Sequence[Entry]) -> str:
    """The generated functions, each under comments that name the modules which it recomputes."""
    places: dict[fx.GraphModule, dict[str, None]] = defaultdict(dict)
    for run in (run for stage in program.stages for run in stage.runs):
        made = [entries[order.entry] for order in run]
        if all(entry.again for entry in made):
            names = dict.fromkeys(module_phrase(entry.call.module) for entry in made)
            places[Replay.of(run, entries).module][" ".join(", ".join(names).split())] = None
    return "\n\n".join(
        "".join(f"# In {place}\n" for place in its_places)
        + source_of(module, f"recompute_{number}")
        for number, (module, its_places) in enumerate(places.items())
    )


def work_back(entry: int, reads: Iterable[int], makes: Iterable[int], needed: set[int]) -> Order:
    """The order for an entry after which `needed` is used. That becomes what is used before it."""
    keeps = tuple(slot for slot in makes if slot in needed)
    needed.difference_update(keeps)
    drops = tuple(slot for slot in reads if slot not in needed)
    needed.update(drops)
    return Order(entry, keeps, drops)


def ancestry(
    entries: Sequence[Entry], targets: Iterable[TapeSlot], have: Callable[[TapeSlot], bool]
) -> set[int]:
    """The entries that must run to make `targets` from the slots that one can `have`."""

    def makers(slots: Iterable[TapeSlot]) -> list[int]:
        return [slot.maker for slot in slots if not (slot.external or have(slot))]

    return reached(makers(targets), lambda index: makers(entries[index].reads))


def route(
    entries: Sequence[Entry],
    targets: Collection[TapeSlot],
    have: Callable[[TapeSlot], bool],
    away: Set[int] = frozenset(),
) -> list[Order]:
    """Orders that make `targets` and leave nothing else behind. Those `away` go to the host."""
    needed = {slot.index for slot in targets if not have(slot)}
    sent = needed & away
    needed -= sent
    orders = []
    for index in sorted(ancestry(entries, targets, have), reverse=True):
        entry = entries[index]
        reads = [slot.index for slot in entry.reads if not (slot.external or have(slot))]
        makes = [slot.index for slot in entry.makes]
        order = work_back(index, reads, makes, needed)
        orders.append(order._replace(sends=tuple(sent.intersection(makes))) if sent else order)
    return orders[::-1]
