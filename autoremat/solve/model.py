"""The CP-SAT model: which of a given sequence of runs to make.

Variables. A Boolean for each optional run, and for each tensor and each stretch between two runs
that make or read it, one for whether it is held. Most of the latter are constants or repeat another
variable, so the model grows with the optional runs and not with the step.

Constraints. Every op runs. A run's inputs are held, and what is held was held before or has just
been made. At each run, what is held fits the limit.

Objective. The seconds of the runs, plus a price on memory above an aim, if the caller sets one.

Offered every op in every place, the model is exact (`exact`). Offered a schedule and a few runs
more, it searches a neighbourhood (`neighbourhoods`).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ortools.sat.python import cp_model

from autoremat.solve.graph import Graph
from autoremat.solve.problem import Schedule

_TICKS = 2**32
"""The objective's units in the slowest op. Seconds are rounded down, so bounds stay valid."""
_EXCESS_UNITS = 256
_SECONDS_PER_DETERMINISTIC = 1.3
_SECONDS_PER_TERM = 1.2e-6
_SECONDS_PER_SOLVE = 0.002


class Run(NamedTuple):
    """One op in one place."""

    op: int
    optional: bool = False
    first: bool = False
    """Whether this optional run may be the op's first. One such run of each op is made."""
    hint: bool = True
    """Whether the schedule at hand makes it."""
    loose: bool = False
    """Neighbouring loose runs stand for their ops run in any order and any number of times.

    Only the memory that every such order needs is counted, so the model gives a lower bound.
    """


class Pressure(NamedTuple):
    """Memory above `aim_bytes` costs `seconds_per_byte` wherever it is measured."""

    aim_bytes: int
    seconds_per_byte: float


@dataclass(frozen=True, slots=True)
class Answer:
    schedule: Schedule | None
    proved: bool
    """Whether the search ended, with the best schedule or the proof that there is none."""
    bound_seconds: float
    """No choice of the runs adds less time. Meaningless under `Pressure`."""
    work_seconds: float
    """CP-SAT's deterministic time, with an allowance for building the model."""


class _Flag(NamedTuple):
    """A Boolean of the model, or a constant, with its value in the schedule at hand."""

    literal: cp_model.LiteralT
    hint: bool

    def __invert__(self) -> _Flag:
        if self is _YES or self is _NO:
            return _NO if self.hint else _YES
        return _Flag(~self.literal, not self.hint)


_YES, _NO = _Flag(True, True), _Flag(False, False)
_Terms = list[tuple[_Flag, int]]


class Model:
    def __init__(
        self, graph: Graph, runs: Sequence[Run], limit_bytes: int, pressure: Pressure | None = None
    ) -> None:
        self._graph, self._runs, self._limit_bytes = graph, runs, limit_bytes
        self._pressure = pressure
        self._model = cp_model.CpModel()
        self._size = len(runs)
        self._made = [self._flag(run.hint) if run.optional else _YES for run in runs]
        self._runs_of: dict[int, list[int]] = defaultdict(list)
        for at, run in enumerate(runs):
            self._runs_of[run.op].append(at)
        self._excesses: list[cp_model.IntVar] = []
        self._aim_bytes = min(pressure.aim_bytes, limit_bytes) if pressure else limit_bytes
        self._excess_unit_bytes = -(-(limit_bytes - self._aim_bytes) // _EXCESS_UNITS)
        self._every_op_runs()
        self._tensors_are_held_and_fit()
        self._minimise_time()

    def one_of(self, positions: Iterable[int]) -> None:
        """Exactly one of these runs is made."""
        self._model.add_exactly_one(self._made[at].literal for at in positions)

    def adds_at_least(self, seconds: float) -> None:
        """A bound that is known already, so that a schedule which meets it ends the search."""
        ticks = int((seconds + self._owed_seconds) / self._tick)
        self._model.add(self._time >= ticks - len(self._runs))

    def solve(self, work_seconds: float) -> Answer:
        solver = cp_model.CpSolver()
        parameters = solver.parameters
        parameters.num_workers = 1
        parameters.max_deterministic_time = work_seconds
        parameters.absolute_gap_limit = len(self._runs)  # what rounding can lose
        parameters.catch_sigint_signal = False  # Ctrl-C must reach Python
        parameters.linearization_level = 2
        parameters.cp_model_presolve = False
        parameters.cp_model_probing_level = 0
        parameters.symmetry_level = 0
        status = solver.solve(self._model)
        if status == cp_model.MODEL_INVALID:
            raise RuntimeError(f"CP-SAT refused the model: {self._model.validate()}")
        schedule, bound_seconds = None, math.inf
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            made = zip(self._runs, self._made, strict=True)
            schedule = tuple(
                run.op for run, flag in made if flag is _YES or solver.boolean_value(flag.literal)
            )
        if status != cp_model.INFEASIBLE:
            bound_seconds = solver.best_objective_bound * self._tick - self._owed_seconds
        proved = status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)
        spent = _SECONDS_PER_DETERMINISTIC * solver.deterministic_time
        spent += _SECONDS_PER_SOLVE + _SECONDS_PER_TERM * self._size
        return Answer(schedule, proved, bound_seconds, spent)

    def _every_op_runs(self) -> None:
        graph = self._graph
        for index, positions in self._runs_of.items():
            firsts = [self._made[at] for at in positions if self._runs[at].first]
            if firsts and (index < graph.problem.reruns_from or not graph.ops[index].recomputable):
                self._model.add_exactly_one(flag.literal for flag in firsts)
            elif firsts:
                self._require(firsts)

    def _tensors_are_held_and_fit(self) -> None:
        """Goes through the runs last first, since what is held follows from what is read later."""
        graph, runs = self._graph, self._runs
        held = _Held(graph.sizes, graph.problem.reserved_bytes)
        for tensor in graph.results:
            held[tensor] = _YES
        turn = self._turn() if graph.dropped else None
        rows = _Rows(self._fits)
        for loose, stretch in groupby(reversed(range(len(runs))), lambda at: runs[at].loose):
            positions = list(stretch)
            if loose:
                self._loose_runs_fit(positions, held, rows)
            for at in positions:
                if at == turn:
                    for tensor in graph.dropped:
                        self._require([~held[tensor]])
                        held[tensor] = _NO
                op = graph.ops[runs[at].op]
                dying = [(t, held[t]) for t in op.overwrites if held[t] is not _YES]
                self._step_back(at, held)
                if not loose:
                    rows.add(held, *self._own_bytes(at, dying))
        rows.close()
        for flag in [*held.doubtful.values(), *[_YES] * len(held.certain)]:
            self._require([~flag])

    def _turn(self) -> int:
        """The last run that may be a forward op's first."""
        runs = self._runs
        forward = (self._runs_of[index] for index in range(self._graph.turn))
        return max(at for own in forward for at in own if at == own[0] or runs[at].first)

    def _step_back(self, at: int, held: _Held) -> None:
        """From what is held after a run to what is held before it."""
        graph, made = self._graph, self._made[at]
        op = graph.ops[self._runs[at].op]
        for tensor in op.outputs:
            if tensor in graph.results:
                held[tensor] = self._ran_before(at)
            else:
                held[tensor] = self._unless(held[tensor], made)
        for tensor in op.inputs:
            if tensor in graph.results:
                self._require([~made, held[tensor]])
            elif held[tensor] is not _YES:
                sure = made is _YES or self._is_read_as_it_is(tensor, at)
                held[tensor] = _YES if sure else self._either(held[tensor], made)

    def _is_read_as_it_is(self, tensor: int, at: int) -> bool:
        """Whether the op runs here or later, before anything can make the tensor again.

        The other constraints imply this, but their linear relaxation does not.
        """
        firsts = [own for own in self._runs_of[self._runs[at].op] if self._runs[own].first]
        makers = self._runs_of[self._graph.maker[tensor]]
        return at in firsts[:1] and not any(at < maker < firsts[-1] for maker in makers)

    def _ran_before(self, at: int) -> _Flag:
        own = self._runs_of[self._runs[at].op]
        earlier = [self._made[other] for other in own if other < at]
        if not earlier:
            return _NO
        if not any(self._runs[other].first for other in own if other >= at):
            return _YES
        flag = self._flag(any(each.hint for each in earlier))
        self._model.add_max_equality(flag.literal, [each.literal for each in earlier])
        return flag

    def _own_bytes(self, at: int, dying: list[tuple[int, _Flag]]) -> tuple[int, _Terms]:
        """A run's outputs and workspace, less an input that it overwrites: fixed, and in terms."""
        graph, made = self._graph, self._made[at]
        op = graph.ops[self._runs[at].op]
        own_bytes = op.workspace_bytes + sum(graph.sizes[tensor] for tensor in op.outputs)
        if made is _YES and not dying:
            return own_bytes, []
        terms = [(made, own_bytes)]
        if dying := [(tensor, kept) for tensor, kept in dying if tensor not in graph.results]:
            frees = [~kept for _, kept in dying]
            if made is _YES and (len(frees) == 1 or any(each is _YES for each in frees)):
                reuses = frees[0] if len(frees) == 1 else _YES
            else:
                reuses = self._flag(made.hint and any(each.hint for each in frees))
                self._require([~reuses, made])
                self._require([~reuses, *frees])
            terms.append((reuses, -max(graph.sizes[tensor] for tensor, _ in dying)))
        fixed_bytes = sum(size for flag, size in terms if flag is _YES)
        return fixed_bytes, [(flag, size) for flag, size in terms if flag is not _YES]

    def _loose_runs_fit(self, positions: list[int], held: _Held, rows: _Rows) -> None:
        """Each holds its own tensors, and those that are needed later and none of them makes."""
        graph = self._graph
        through = held.copy()
        for at in positions:
            for tensor in graph.ops[self._runs[at].op].outputs:
                if tensor not in graph.results:
                    through[tensor] = self._unless(through[tensor], self._made[at])
        for at in positions:
            op, made, others = graph.ops[self._runs[at].op], self._made[at], through.copy()
            inputs = set(op.inputs) - graph.results
            dying = [(t, through[t]) for t in op.overwrites if through[t] is not _YES]
            for tensor in inputs:
                others[tensor] = _NO
            fixed_bytes, terms = self._own_bytes(at, dying)
            rows.add(others, fixed_bytes, [*terms, (made, sum(graph.sizes[t] for t in inputs))])
        rows.close()

    def _fits(self, fixed_bytes: int, terms: _Terms) -> None:
        if fixed_bytes + sum(size for _, size in terms if size > 0) <= self._aim_bytes:
            return
        self._size += len(terms)
        total = cp_model.LinearExpr.weighted_sum(
            [flag.literal for flag, _ in terms], [size for _, size in terms]
        )
        if not terms or not self._excess_unit_bytes:
            self._model.add(total <= self._limit_bytes - fixed_bytes)
            return
        unit, room_bytes = self._excess_unit_bytes, self._limit_bytes - fixed_bytes
        excess = self._model.new_int_var(0, _EXCESS_UNITS, "")
        spare_bytes = room_bytes - sum(size for flag, size in terms if flag.hint)
        self._model.add_hint(excess, max(0, _EXCESS_UNITS - spare_bytes // unit))
        self._model.add(total - unit * excess <= room_bytes - unit * _EXCESS_UNITS)
        self._excesses.append(excess)

    def _minimise_time(self) -> None:
        graph, runs = self._graph, self._runs
        optional = [at for at, run in enumerate(runs) if run.optional]
        seconds = [graph.ops[runs[at].op].seconds for at in optional]
        price = self._pressure.seconds_per_byte * self._excess_unit_bytes if self._pressure else 0
        self._tick = (max([price, *seconds]) or 1.0) / _TICKS
        fixed_seconds = graph.seconds(run.op for run in runs if not run.optional)
        self._owed_seconds = graph.seconds(self._runs_of) - fixed_seconds
        self._time = cp_model.LinearExpr.weighted_sum(
            [self._made[at].literal for at in optional], [int(s / self._tick) for s in seconds]
        )
        excess = cp_model.LinearExpr.sum(self._excesses)
        self._model.minimize(self._time + math.ceil(price / self._tick) * excess)

    def _flag(self, hint: bool) -> _Flag:
        variable = self._model.new_bool_var("")
        self._model.add_hint(variable, hint)
        self._size += 10
        return _Flag(variable, hint)

    def _require(self, flags: Sequence[_Flag]) -> None:
        """At least one of them holds."""
        if not any(flag is _YES for flag in flags):
            self._model.add_bool_or([flag.literal for flag in flags if flag is not _NO])

    def _either(self, one: _Flag, other: _Flag) -> _Flag:
        """A flag that holds at least where one of the two does."""
        if one is _NO:
            return other
        flag = self._flag(one.hint or other.hint)
        self._require([~one, flag])
        self._require([~other, flag])
        return flag

    def _unless(self, needed: _Flag, made: _Flag) -> _Flag:
        """A flag that holds at least where a tensor is needed and not made."""
        if needed is _NO or made is _YES:
            return _NO
        if needed is _YES:
            return ~made
        flag = self._flag(needed.hint and not made.hint)
        self._require([~needed, made, flag])
        return flag


class _Held:
    """For each tensor, whether it is held at one point of the runs."""

    def __init__(self, sizes: Sequence[int], fixed_bytes: int) -> None:
        self._sizes = sizes
        self.certain: set[int] = set()
        self.doubtful: dict[int, _Flag] = {}
        self.fixed_bytes = fixed_bytes
        self.revision = 0
        """Counts the changes to `doubtful`."""

    def __getitem__(self, tensor: int) -> _Flag:
        return _YES if tensor in self.certain else self.doubtful.get(tensor, _NO)

    def __setitem__(self, tensor: int, flag: _Flag) -> None:
        if tensor in self.certain:
            self.certain.remove(tensor)
            self.fixed_bytes -= self._sizes[tensor]
        elif self.doubtful.pop(tensor, None):
            self.revision += 1
        if flag is _YES:
            self.certain.add(tensor)
            self.fixed_bytes += self._sizes[tensor]
        elif flag is not _NO:
            self.doubtful[tensor] = flag
            self.revision += 1

    def terms(self) -> _Terms:
        return [(flag, self._sizes[tensor]) for tensor, flag in self.doubtful.items()]

    def copy(self) -> _Held:
        other = _Held(self._sizes, self.fixed_bytes)
        other.certain, other.doubtful = set(self.certain), dict(self.doubtful)
        return other


class _Rows:
    """Of consecutive runs whose memory has the same variables, only the fullest is constrained."""

    def __init__(self, fits: Callable[[int, _Terms], None]) -> None:
        self._fits = fits
        self._key: tuple[_Held, int] | None = None
        self._fixed_bytes = 0
        self._terms: _Terms = []

    def add(self, held: _Held, fixed_bytes: int, terms: _Terms) -> None:
        fixed_bytes += held.fixed_bytes
        if terms:
            self._fits(fixed_bytes, held.terms() + terms)
        elif self._key == (held, held.revision):
            self._fixed_bytes = max(self._fixed_bytes, fixed_bytes)
        else:
            self.close()
            self._key = held, held.revision
            self._fixed_bytes, self._terms = fixed_bytes, held.terms()

    def close(self) -> None:
        if self._key:
            self._fits(self._fixed_bytes, self._terms)
        self._key = None
