"""The budget, plans and statistics that a method's traced and recorded calls share."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from autoremat.budget import Budget, format_bytes
from autoremat.cost.costs import Costs
from autoremat.cost.devices import Roofline
from autoremat.cost.reserve import current_reserve
from autoremat.cost.settings import backend_settings
from autoremat.plan.plan import Plan
from autoremat.planning.planner import Planner
from autoremat.run.checkpoints import Checkpoints
from autoremat.run.ledger import Claim, Ledgers
from autoremat.run.stats import Stats
from autoremat.run.weights import Weights, require_same_model
from autoremat.solve.manual import Manual
from autoremat.solve.problem import Problem, Solution
from autoremat.solve.timeline import Timeline
from autoremat.support.collector import collector_paused
from autoremat.support.progress import QUIET_SECONDS, spinner
from autoremat.support.undo import holding, undoing

log = logging.getLogger("autoremat")

Result = TypeVar("Result")


class _Open(threading.local):
    claim: Claim | None = None


class Session:
    """The state of one call to `optimize` or `analyze`."""

    def __init__(
        self,
        model: object,
        budget: Budget,
        stand_in: Roofline | None = None,
        saved: Plan | None = None,
        manual: Manual | None = None,
    ) -> None:
        self.model = model
        """The module or the plain function."""
        self.planner = Planner(budget, saved, manual)
        self.stats = Stats()
        self.latest: Plan | None = None
        self.in_flight: weakref.WeakSet[Checkpoints] = weakref.WeakSet()
        self.ledgers = Ledgers()
        """Shared with the sessions of the model's other methods and submodules."""
        self._open = _Open()
        self.lock = threading.RLock()
        """Held while planning."""
        self._planning = False
        self._stand_in = stand_in
        self._costs: dict[Hashable, Costs] = {}

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def claim(self) -> Claim | None:
        """That of the training call which this thread is in."""
        return self._open.claim

    @contextlib.contextmanager
    def claiming(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Surrounds a training call, which shares the budget with those that await backward."""
        with undoing(setattr, self._open, "claim", self._open.claim):
            self.ledgers.latest = ledger = self.ledgers.current()
            self._open.claim = claim = Claim(ledger, self.planner, self.model, inputs)
            with claim.forward():
                yield

    def planned(self, attempt: Callable[[], Result], is_whole_step: bool) -> Result:
        """`attempt()`, for which the open claim makes room if it raises `BudgetError`."""
        return attempt() if self.claim is None else self.claim.planned(attempt, is_whole_step)

    def described(self) -> Plan | None:
        """The latest plan, with the figures of all the forward passes of its step."""
        return self.latest and self.ledgers.latest.described(self.latest, self.planner.whole_bytes)

    def costs(self, device: torch.device) -> Costs:
        key = device, backend_settings()
        if key not in self._costs:
            self._costs[key] = Costs(device, self._stand_in)
            if isinstance(self.model, nn.Module):
                self._costs[key].lend(self.model.parameters())
        return self._costs[key]

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Surrounds slow work. After a second it shows progress, and then logs the result."""
        start, before = time.perf_counter(), self.latest
        with holding(self.lock):
            if self._planning:
                yield
                return
            with undoing(setattr, self, "_planning", False):
                self._planning = True
                with spinner(f"autoremat is planning {self.name}"), collector_paused():
                    yield
        seconds, plan = time.perf_counter() - start, self.latest
        if seconds > QUIET_SECONDS and plan is not None and plan is not before:
            peaks = format_bytes(plan.baseline_peak_bytes), format_bytes(plan.peak_bytes)
            added = 100 * plan.extra_seconds / (plan.baseline_seconds or 1)
            message = "planned %s in %.1f s: peak %s -> %s, time %+.0f%% (predicted)"
            log.info(message, self.name, seconds, *peaks, added)

    def conclude(
        self,
        problem: Problem,
        solution: Solution,
        *,
        costs: Costs,
        capture: Literal["traced", "recorded"],
        baseline_peak_bytes: int,
        baseline_seconds: float,
        weights: Weights,
        slack_bytes: int = 0,
        notes: Sequence[str] = (),
        code: str = "",
        baseline_timeline: Timeline = (),
    ) -> Plan:
        """Make a solution the latest plan, or raise `BudgetError` if it is over the budget."""
        planner = self.planner
        require_same_model(planner.saved, weights)
        solution = planner.stretched(solution, slack_bytes)
        if solution.status == "over budget":
            raise planner.refuse(problem, solution, slack_bytes)
        if planner.headroom:
            planner.headroom.prepare_for(solution.peak_bytes)
        self.stats.plans += 1
        self.latest = Plan(
            budget_bytes=planner.budget_bytes
            or planner.needed_bytes(solution.peak_bytes, slack_bytes),
            peak_bytes=solution.peak_bytes,
            baseline_peak_bytes=baseline_peak_bytes,
            weight_bytes=weights.total_bytes,
            trainable_bytes=weights.trainable_bytes,
            extra_seconds=solution.extra_seconds,
            baseline_seconds=baseline_seconds,
            bound_seconds=solution.bound_seconds,
            solve_seconds=solution.solve_seconds,
            status=solution.status,
            model=self.name,
            fingerprint=weights.fingerprint,
            device=costs.name,
            measured=costs.measures,
            capture=capture,
            notes=(*notes, *current_reserve().notes),
            problem=problem,
            schedule=solution.schedule,
            code=code,
            baseline_timeline=baseline_timeline,
        )
        return self.latest
