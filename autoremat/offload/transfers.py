"""Decides which tensors of a schedule go to the host, and when. Imports no torch.

Copies run one after another on a side stream, and only those are planned that hide behind compute.
Tensors leave in the order in which they are made, and come back as late as their first use allows.
A tensor counts as held until its copy out has ended, and again from the start of its copy in, so a
slower link than was measured costs time but no memory.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate

_SMALLEST_BYTES = 64 << 10  # below this, a copy costs more to launch than to run


@dataclass(frozen=True)
class Link:
    """The bandwidth between a device and the host, and the host memory that may be used."""

    bytes_per_second: float
    host_bytes: int

    def capacity_bytes(self, problem: Problem) -> int:
        """The most that can leave during the forward pass."""
        seconds = sum(op.seconds for op in problem.ops if op.forward)
        return min(self.host_bytes, int(seconds * self.bytes_per_second))


@dataclass(frozen=True)
class Transfer:
    """One round trip, in positions of the schedule."""

    tensor: int
    made: int
    """The copy out starts after this."""
    released: int
    """The device's copy is freed after this."""
    fetched: int
    """The copy in starts before this."""
    needed: int


def plan_transfers(
    problem: Problem,
    schedule: Schedule,
    link: Link,
    room_bytes: int | None,
    movable: Container[int] | None = None,
) -> tuple[Transfer, ...]:
    """Add transfers until the peak is within `room_bytes`, or no more hide behind compute.

    Given `movable`, no other tensor leaves.
    """
    simulation = simulate(problem, schedule)
    profile, turn = list(simulation.profile_bytes), simulation.turn
    starts = [0.0, *accumulate(problem.ops[index].seconds for index in schedule)]
    transfers = []
    host_bytes, out_free_from, in_free_until = link.host_bytes, 0.0, starts[-1]
    for tensor, made, last_use, needed in _waiting(problem, schedule, simulation.lifetimes, turn):
        if room_bytes is not None and max(profile) <= room_bytes:
            break
        if movable is not None and tensor not in movable:
            continue
        nbytes = problem.tensor_bytes[tensor]
        seconds = nbytes / link.bytes_per_second
        gone_at = max(out_free_from, starts[made + 1]) + seconds
        fetch_at = min(in_free_until, starts[needed]) - seconds
        released = max(last_use, bisect_left(starts, gone_at) - 1)
        fetched = bisect_right(starts, fetch_at) - 1
        pinned_bytes = 1 << (nbytes - 1).bit_length()  # as the host's allocator rounds
        if released + 1 < turn <= fetched and pinned_bytes <= host_bytes:
            transfers.append(Transfer(tensor, made, released, fetched, needed))
            _lift(profile, transfers[-1], nbytes)
            host_bytes, out_free_from, in_free_until = host_bytes - pinned_bytes, gone_at, fetch_at
    return tuple(transfers)


def peak_with(problem: Problem, schedule: Schedule, transfers: Sequence[Transfer]) -> int:
    return max(profile_with(problem, schedule, transfers), default=0)


def profile_with(problem: Problem, schedule: Schedule, transfers: Sequence[Transfer]) -> list[int]:
    """The bytes on the device while each op of the schedule runs."""
    profile = list(simulate(problem, schedule).profile_bytes)
    for transfer in transfers:
        _lift(profile, transfer, problem.tensor_bytes[transfer.tensor])
    return profile


def _lift(profile: list[int], transfer: Transfer, nbytes: int) -> None:
    away = slice(transfer.released + 1, transfer.fetched)
    profile[away] = [held - nbytes for held in profile[away]]


def _waiting(
    problem: Problem, schedule: Schedule, lifetimes: list[tuple[int, int, int]], turn: int
) -> Iterator[tuple[int, int, int, int]]:
    """Each tensor held across the turn, where it is made, and its uses on either side."""
    uses: dict[int, list[int]] = defaultdict(list)
    for position, index in enumerate(schedule):
        for tensor in problem.ops[index].inputs:
            uses[tensor].append(position)
    for made, tensor, last in sorted((made, tensor, last) for tensor, made, last in lifetimes):
        if made < turn <= last < len(schedule) and problem.tensor_bytes[tensor] >= _SMALLEST_BYTES:
            later = bisect_left(uses[tensor], turn)
            yield tensor, made, max([made, *uses[tensor][:later]]), uses[tensor][later]
