"""CP-SAT chooses the option for each slot of a plan, with sizes exact to a small unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ortools.sat.python import cp_model

from autoremat.solve.moves import Move, Moves, Slot

_BUDGET_UNITS = 2**22
_TIME_UNITS = 2**20
RELATIVE_GAP = 0.002


@dataclass(frozen=True, slots=True)
class Choice:
    slots: list[Slot]
    gap_seconds: float
    """The most that any other choice for these slots could save."""
    optimal: bool


def choose(moves: Moves, slots: Sequence[Slot], budget_bytes: int, work: float) -> Choice:
    """Improve on `slots`, which fit the budget, within `work` deterministic seconds."""
    model = _Model(moves, slots, budget_bytes)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_deterministic_time = work
    solver.parameters.relative_gap_limit = RELATIVE_GAP
    solver.parameters.catch_sigint_signal = False  # Ctrl-C must reach Python
    solver.parameters.cp_model_presolve = False
    solver.parameters.cp_model_probing_level = 0
    solver.parameters.symmetry_level = 0
    status = solver.solve(model.model)
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return Choice(list(slots), sum(slot.move.seconds for slot in slots), optimal=False)
    chosen = [
        replace(slot, move=next(move for move, picked in picks if solver.value(picked)))
        for slot, picks in zip(slots, model.picks, strict=True)
    ]
    gap = (solver.objective_value - solver.best_objective_bound) * model.unit_seconds
    return Choice(chosen, gap, optimal=status == cp_model.OPTIMAL)


class _Model:
    def __init__(self, moves: Moves, slots: Sequence[Slot], budget_bytes: int) -> None:
        self.model = cp_model.CpModel()
        self._moves = moves
        self._slots = slots
        self._unit_bytes = budget_bytes // _BUDGET_UNITS + 1
        self._budget = budget_bytes // self._unit_bytes
        self.picks = [self._one_move_fills(slot) for slot in slots]
        longest = max(move.seconds for picks in self.picks for move, _ in picks)
        self.unit_seconds = (longest or 1.0) / _TIME_UNITS
        self._peak_fits_budget()
        self._minimise_time()

    def _one_move_fills(self, slot: Slot) -> list[tuple[Move, cp_model.IntVar]]:
        picks = [(move, self.model.new_bool_var("")) for move in self._moves.rivals(slot)]
        self.model.add_exactly_one(picked for _, picked in picks)
        for move, picked in picks:
            self.model.add_hint(picked, move is slot.move)
        return picks

    def _peak_fits_budget(self) -> None:
        """`held` runs along each pass, so the model is linear in the number of slots."""
        held: dict[int | None, cp_model.LinearExprT] = {None: 0}
        hint: dict[int | None, int] = {None: 0}
        for at, (slot, picks) in enumerate(zip(self._slots, self.picks, strict=True)):
            needs = [self._units(self._moves.need_bytes(m, slot.sweep_stop)) for m, _ in picks]
            kept = [self._units(move.kept_bytes) for move, _ in picks]
            self.model.add(held[slot.parent] + _total(picks, needs) <= self._budget)
            held[at] = self.model.new_int_var(0, self._budget, "")
            self.model.add(held[at] == held[slot.parent] + _total(picks, kept))
            hint[at] = hint[slot.parent] + self._units(slot.move.kept_bytes)
            self.model.add_hint(held[at], hint[at])

    def _minimise_time(self) -> None:
        picks = [pick for picks in self.picks for pick in picks]
        ticks = [round(move.seconds / self.unit_seconds) for move, _ in picks]
        self.model.minimize(_total(picks, ticks))

    def _units(self, size_bytes: int) -> int:
        return -(-size_bytes // self._unit_bytes)


def _total(picks: list[tuple[Move, cp_model.IntVar]], amounts: list[int]) -> cp_model.LinearExpr:
    return cp_model.LinearExpr.weighted_sum([picked for _, picked in picks], amounts)
