"""The simulator: the only judge of a schedule's validity, peak and time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from autoremat.solve.problem import Problem, Schedule

Lifetime = tuple[int, int, int]
"""One copy of a tensor: its index, the step that makes it and the last step that needs it."""


@dataclass(frozen=True, slots=True)
class Simulation:
    """What a schedule does to memory. A step is a position in the schedule."""

    profile_bytes: list[int]
    """Bytes held while each step runs, workspace included."""
    extra_seconds: float
    lifetimes: list[Lifetime]
    """Results end at `len(schedule)`."""
    overwritten: dict[int, int]
    """For each step that writes its result into a dying input, that input."""
    turn: int
    """The number of steps in the forward pass, which ends with its last op's first run."""

    @property
    def peak_bytes(self) -> int:
        return max(self.profile_bytes, default=0)

    @property
    def peak_step(self) -> int:
        return self.profile_bytes.index(self.peak_bytes)


def unplanned(problem: Problem) -> Schedule:
    """The schedule that recomputes nothing."""
    return tuple(range(len(problem.ops)))


def unplanned_peak_bytes(problem: Problem) -> int:
    return simulate(problem, unplanned(problem)).peak_bytes


def simulate(problem: Problem, schedule: Schedule) -> Simulation:
    """Play `schedule` through. Raises `ValueError` if it is not a schedule of `problem`."""
    ops, sizes = problem.ops, problem.tensor_bytes
    extra_seconds = check(problem, schedule)
    lifetimes = _lifetimes(problem, schedule)

    change = [0] * (len(schedule) + 2)
    change[0] = problem.reserved_bytes
    for tensor, first, last in lifetimes:
        change[first] += sizes[tensor]
        change[last + 1] -= sizes[tensor]
    profile = [
        held + ops[index].workspace_bytes
        for held, index in zip(accumulate(change), schedule, strict=False)
    ]

    overwritten: dict[int, int] = {}
    for tensor, first, last in lifetimes:
        if first < last < len(schedule) and tensor in ops[schedule[last]].overwrites:
            overwritten.setdefault(last, tensor)
    for step, tensor in overwritten.items():
        profile[step] -= sizes[tensor]
    return Simulation(profile, extra_seconds, lifetimes, overwritten, turn_of(problem, schedule))


def turn_of(problem: Problem, schedule: Schedule) -> int:
    """The number of steps in the forward pass of a valid schedule."""
    count = problem.turn
    return schedule.index(list(dict.fromkeys(schedule))[count - 1]) + 1 if count else 0


def check(problem: Problem, schedule: Schedule) -> float:
    """The seconds of recomputation. Raises `ValueError` if an op repeats or moves and must not."""
    ops = problem.ops
    places: list[range] = []
    ran: set[int] = set()
    seconds = 0.0
    for index in schedule:
        if index in ran:
            allowed = ops[index].recomputable and len(ran) >= problem.reruns_from
            seconds += ops[index].seconds
        elif not (allowed := index == len(ran) < len(ops)) and 0 <= index < len(ops):
            places = places or problem.places()
            allowed = len(ran) in places[index]
        if not allowed:
            raise ValueError(f"op {index} cannot run after the first {len(ran)} ops")
        ran.add(index)
    if len(ran) != len(ops):
        raise ValueError(f"the schedule stops before op {min(set(range(len(ops))) - ran)}")
    return seconds


def _lifetimes(problem: Problem, schedule: Schedule) -> list[Lifetime]:
    ops = problem.ops
    results = set(problem.results)
    lifetimes: list[Lifetime] = []
    last_use: dict[int, int] = {}
    for step in reversed(range(len(schedule))):
        op = ops[schedule[step]]
        for tensor in op.outputs:
            if tensor not in results:
                lifetimes.append((tensor, step, last_use.pop(tensor, step)))
        for tensor in op.inputs:
            last_use.setdefault(tensor, step)

    # Readers of a result always get its first copy, so any later copy dies where it is made.
    made: set[int] = set()
    for step, index in enumerate(schedule):
        for tensor in ops[index].outputs:
            if tensor in results:
                lifetimes.append((tensor, step, step if tensor in made else len(schedule)))
                made.add(tensor)
                if last_use.get(tensor, -1) > step:
                    del last_use[tensor]
    for tensor in last_use:
        raise ValueError(f"an op reads tensor {tensor} before it is made")
    return lifetimes
