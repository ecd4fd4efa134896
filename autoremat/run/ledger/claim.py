"""`Claim`: gets one forward pass its part of a budget that it may share with other passes."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from autoremat.compat import _torch
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.planning.planner import Planner
from autoremat.planning.portion import Portion
from autoremat.run.checkpoints import Checkpoints
from autoremat.run.ledger.forecast import Demand
from autoremat.run.ledger.tally import Counted, counted

if TYPE_CHECKING:
    from autoremat.run.ledger.ledger import Ledger

Result = TypeVar("Result")

_LIMIT_STEP = 2 ** (1 / 16)  # limits are rounded down, so that a long rollout has few plans
_AMPLE = 4  # times the unplanned peak: no plan gains from a higher limit
_CALLERS_COPIES = 3  # of an output, as the temporaries of `x + step * model(x)` take
_LARGE_GRADIENTS = 16  # they matter if so many of them are as large as the budget


class Costing(NamedTuple):
    """What a forward pass was planned to take."""

    plan: Plan
    spare_bytes: int
    """How far the plan's peak is below the limit that it was made for."""
    standing_bytes: int
    """Held until its backward pass even if it drops all that it can, such as copies of inputs."""
    saved_bytes: Callable[[], int]
    """What it would keep without a plan, apart from its outputs."""


class Claim:
    """Sets the limit that one call is planned for, and makes room for its backward pass.

    When the call has no plan in that limit, these are tried in turn: the other passes drop their
    saved tensors, abandoned passes stop counting, and a total or a share grows.

    It refers to the pass only weakly, and leaves the ledger when the pass is freed.
    """

    costing: Costing

    def __init__(
        self, ledger: Ledger, planner: Planner, model: object, inputs: Sequence[Tensor]
    ) -> None:
        self._ledger, self._planner, self.model = ledger, planner, id(model)
        self.inputs: Counted = counted(inputs)
        self.outputs: Counted = []
        self.shapes = self.model, *(None if x.is_nested else x.shape for x in inputs)
        self.nodes = range(_torch.next_sequence_number(), 0)
        """The sequence numbers of the pass's autograd nodes."""
        self._passes: list[weakref.ref[Checkpoints]] = []
        self.fixed_bytes = 0
        """The bytes of its inputs that no earlier pass of the step has counted."""
        self.missed_steps = 0
        """How many later steps have run their backward passes without it."""
        self.is_served = False
        """Whether a backward pass has gone through it, and ended."""
        self.is_shed = False
        """Whether it has dropped its saved tensors, so that another pass could run."""
        self._is_chained = any(x.grad_fn is not None for x in inputs)
        self._position: int | None = None
        self._task: int | None = None
        self._wanted_bytes = 0

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Surrounds the forward pass, during which the planner's budget is this pass's portion."""
        ledger = self._ledger
        self._position = ledger.admit()
        self._follow(0)
        if self._position is not None:
            ledger.count_inputs(self)
            self._want(self._expected_bytes())
        with self._planner.within(self._portion()):
            yield

    def join(self, checkpoints: Checkpoints, costing: Costing, outputs: Iterable[Any]) -> None:
        """The forward pass has run, and now awaits its backward pass.

        A pass that `create_graph=True` derives from it joins too, and is then the one that counts.
        """
        ledger = self._ledger
        if self._passes:
            self._passes.append(weakref.ref(checkpoints))
            ledger.uncount(self)
            vars(self).pop("demand", None)
        else:
            self._passes.append(
                weakref.ref(checkpoints, functools.partial(_leave, weakref.ref(self)))
            )
            self.nodes = range(self.nodes.start, _torch.next_sequence_number())
        self.costing, self.outputs = costing, self.outputs + counted(outputs)
        self.is_shed = False
        self.note(costing.plan, costing.spare_bytes)
        ledger.add(self)
        if self._is_share:
            ledger.share.keep(self._planner.own_bytes or 0)
            self.expect(lambda: costing.plan.baseline_peak_bytes)

    def leave(self) -> None:
        self._ledger.remove(self)

    def checkpoints(self) -> Checkpoints | None:
        """The saved tensors of its newest pass, unless its autograd graph has been freed."""
        return next(filter(None, (each() for each in reversed(self._passes))), None)

    @functools.cached_property
    def demand(self) -> Demand:
        plan, _, standing_bytes, saved_bytes = self.costing
        output_bytes = _total_bytes(self.outputs)
        fixed_bytes = max(self.fixed_bytes, output_bytes) + standing_bytes
        return Demand(
            plan.baseline_peak_bytes,
            saved_bytes(),
            fixed_bytes,
            output_bytes,
            plan.trainable_bytes,
            has_derivative=len(self._passes) > 1,
        )

    @property
    def extra_seconds(self) -> float:
        """The time that its plan adds, and its whole forward pass if that has to run again."""
        plan = self.costing.plan
        again = (op.seconds for op in plan.problem.ops if op.forward) if self.is_shed else ()
        return plan.extra_seconds + sum(again)

    @property
    def is_alone(self) -> bool:
        """Whether it is the only pass of its step, and no other is expected."""
        return not self._ledger.is_divided

    @property
    def may_give_way(self) -> bool:
        """Whether later passes are likely to need the room of this one's saved tensors."""
        if self._position is None:
            return False
        forecast, budget_bytes = self._ledger.forecast, self._budget_bytes
        return not self._is_foreseen or forecast.unplanned_bytes > (budget_bytes or 0)

    @property
    def adds_gradients(self) -> bool:
        """Whether its weights' gradients will be added to a later pass's, and are worth freeing."""
        budget_bytes, made_bytes = self._budget_bytes, self._ledger.gradient_bytes
        if budget_bytes is None:
            return made_bytes > 0
        return _LARGE_GRADIENTS * (made_bytes + self._coming_bytes) > budget_bytes

    def block(self, nbytes: int) -> int:
        """The most that the allocator takes for a storage of this size."""
        rounding = self._planner.rounding
        return rounding.largest_bytes(rounding.requested_bytes(nbytes))

    def others_bytes(self) -> int:
        """What the step holds beside this pass."""
        return 0 if self.is_alone else self._ledger.others_bytes(self) + self._coming_bytes

    def expect(self, unplanned_peak_bytes: Callable[[], int]) -> None:
        """Raise a share, while it is still being taken, to include this pass's unplanned peak."""
        if self._is_share and self._ledger.share.is_following and self._ledger.others(self):
            known = self._ledger.demands.get(self.shapes)
            if known is None or known.has_derivative or self._passes:
                self._follow(unplanned_peak_bytes())
            else:
                self._follow(known.peak_bytes)

    def note(self, plan: Plan, spare_bytes: int, beside_bytes: int = 0) -> None:
        """Note the step's peak while this plan runs beside what the other passes hold."""
        others_bytes = self.others_bytes() + beside_bytes
        needed_bytes = plan.budget_bytes - max(0, spare_bytes)
        if self._is_chained:  # in `x + model(x)`, a gradient for `x` waits through this pass
            needed_bytes += _total_bytes(self.inputs)
        self._ledger.note_peak(others_bytes + plan.peak_bytes, others_bytes + needed_bytes)

    def note_work(self, peak_bytes: int) -> None:
        """Note the step's peak while work on this pass's deferred outputs takes `peak_bytes`."""
        total_bytes = self.others_bytes() + peak_bytes
        self._ledger.note_peak(total_bytes, total_bytes)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Count these with the pass's outputs, for as long as they live."""
        self.outputs = self.outputs + counted(tensors)
        if self._passes and not self.is_alone:
            self._ledger.uncount(self)
            self._ledger.count(self)

    def shed(self) -> bool:
        """Drop what can be recomputed. False if there was nothing to do."""
        checkpoints, is_running = self.checkpoints(), self._task == _torch.graph_task_id()
        if self.is_shed or is_running or checkpoints is None:
            return False
        self.is_shed = True
        with contextlib.suppress(RuntimeError):  # an edited output, which its backward reports
            checkpoints.shed()
        return True

    def start_backward(self, needed_bytes: int) -> bool:
        """Make the room that the pass's plan needs. False if it needs another plan."""
        ledger = self._ledger
        if (task := _torch.graph_task_id()) != self._task:
            self._task = task
            is_first = ledger.start_backward(self)
            if is_first and not torch.is_grad_enabled():  # with create_graph, the step goes on
                ledger.share.require_enough()
        if self.is_alone:
            return True
        self._want(needed_bytes)
        return self._budget_bytes is None or needed_bytes <= self._free_bytes()

    def make_room(self, needed_bytes: int) -> bool:
        """Whether this pass can have `needed_bytes`, after the others shed or a share grows."""
        self._want(needed_bytes)
        if self._budget_bytes is not None and needed_bytes > self._free_bytes() and self._is_share:
            self._retake(needed_bytes, may_grow=self._ledger.share.is_proven)
        return self._budget_bytes is None or needed_bytes <= self._free_bytes()

    def planned(self, attempt: Callable[[], Result], is_whole_step: bool = True) -> Result:
        """`attempt()` within this pass's portion. If it raises `BudgetError`, room is made for it.

        Unless the pass `is_whole_step`, a share that is too small for it waits for further passes.
        """
        tried: list[tuple[Portion | None, int | None]] = []
        while True:
            portion = self._portion()
            tried.append((portion, self._budget_bytes))
            try:
                with self._planner.within(portion):
                    return attempt()
            except BudgetError as error:
                tried[-1] = portion, self._budget_bytes  # a share has now become bytes
                self._remedy(error, is_whole_step)
                if (self._portion(), self._budget_bytes) in tried:
                    raise self._refusal(error) from None

    def _remedy(self, error: BudgetError, is_whole_step: bool) -> None:
        """Make room for a pass that had no plan, in the order that the class describes."""
        ledger, needed_bytes = self._ledger, self._planner.needed_after(error)
        ledger.floors[self._kind] = needed_bytes
        self._want(needed_bytes)
        if needed_bytes > self._free_bytes() and ledger.others(self):
            ledger.drop_abandoned()
        total_bytes = self.others_bytes() + needed_bytes
        if needed_bytes <= self._free_bytes() or self._planner.stretch_to(total_bytes):
            return
        if self._is_share:
            may_wait = self._task is None and (not is_whole_step or bool(ledger.others(self)))
            self._retake(needed_bytes, may_grow=may_wait or ledger.share.is_proven)

    def _retake(self, needed_bytes: int, may_grow: bool) -> None:
        """Take the share afresh of this step. If it `may_grow`, it also covers what is needed."""
        share = self._ledger.share
        share.is_following = True
        share.keep(self._planner.own_bytes or 0)
        self._follow(self._planner.baseline_bytes)
        if may_grow and needed_bytes > self._free_bytes():
            share.grow_to(self.others_bytes() + needed_bytes)
            self._follow(0)

    def _follow(self, unplanned_peak_bytes: int) -> None:
        """Update a share for this pass's unplanned peak, unless that is 0, and tell the planner."""
        if self._is_share:
            ledger, share = self._ledger, self._ledger.share
            share.fraction = self._planner.budget.amount
            if unplanned_peak_bytes:
                share.follow(ledger.others_unplanned_bytes(self) + unplanned_peak_bytes)
            self._planner.raised_bytes = share.budget_bytes

    def _refusal(self, error: BudgetError) -> BudgetError:
        """The error for the whole step, from that of this pass. Under a total they are the same."""
        if self.is_alone or self._planner.headroom:
            return error
        if others_bytes := self.others_bytes():
            error = refusal.of_passes(self._budget_bytes or 0, error.minimum_bytes, others_bytes)
        self._ledger.refused_bytes = error.minimum_bytes
        return error

    def _expected_bytes(self) -> int:
        """The room in which the forward pass should run, before it has been planned."""
        ledger, forecast = self._ledger, self._ledger.forecast
        known = ledger.demands.get(self.shapes)
        if self._is_foreseen:
            known = known or forecast.demands[self._position or 0]
        if known and self._is_foreseen and self._budget_bytes and self.may_give_way:
            working_bytes = forecast.working_bytes(self._budget_bytes) - forecast.gradient_bytes
            return min(known.peak_bytes, working_bytes * 3 // 4)
        if known:
            return known.peak_bytes + 2 * known.output_bytes
        others = ledger.others(self)
        if not others:
            return 0
        growth = _total_bytes(self.inputs) / max(1, _total_bytes(others[-1].inputs))
        return int(others[-1].demand.peak_bytes * max(1.0, growth))

    def _want(self, nbytes: int) -> None:
        """Have the other passes shed until `nbytes` are free, and some more for the caller."""
        ledger = self._ledger
        self._wanted_bytes = nbytes = max(nbytes, ledger.floors.get(self._kind, 0))
        if self.is_alone:
            return
        if self._is_share and ledger.share.fraction >= 1:  # which the unplanned step always meets
            ledger.share.grow_to(self.others_bytes() + nbytes)
            self._follow(0)
            return
        callers_bytes = 0 if self._is_foreseen else self._callers_bytes()  # a forecast leaves them
        ledger.shed(self, (self._budget_bytes or 0) - self._coming_bytes - callers_bytes - nbytes)

    def _portion(self) -> Portion | None:
        """What the pass may take now, or None for the whole budget."""
        if self.is_alone or (budget_bytes := self._budget_bytes) is None:
            return None
        ledger, free_bytes = self._ledger, max(1, self._free_bytes())
        limit_bytes = free_bytes - min(self._callers_bytes(), free_bytes // 8)
        if known := ledger.demands.get(self.shapes):
            limit_bytes = min(limit_bytes, _AMPLE * known.peak_bytes + (1 << 20))
        limit_bytes = int(_LIMIT_STEP ** math.floor(math.log(limit_bytes, _LIMIT_STEP)))
        floor_bytes = ledger.floors.get(self._kind, 0)
        if self._wanted_bytes <= free_bytes:
            limit_bytes = max(limit_bytes, self._wanted_bytes)
        elif floor_bytes <= free_bytes:
            limit_bytes = max(limit_bytes, floor_bytes)
        if not self._is_followed:
            return Portion(limit_bytes)
        free_bytes += self._coming_bytes - ledger.others_output_bytes(self)
        position = self._position or 0
        return Portion(limit_bytes, ledger.forecast.hold_bytes(position, budget_bytes, free_bytes))

    def _callers_bytes(self) -> int:
        """Left free where possible, for the outputs' gradients and the code between the calls."""
        ledger, known = self._ledger, self._ledger.demands.get(self.shapes)
        unplanned_bytes = ledger.others_unplanned_bytes(self) + (known.peak_bytes if known else 0)
        if unplanned_bytes <= (self._budget_bytes or 0):
            return 0
        copies_bytes = _CALLERS_COPIES * known.output_bytes if known and self._is_chained else 0
        return ledger.others_output_bytes(self) + copies_bytes

    def _free_bytes(self) -> int:
        return (self._budget_bytes or 0) - self.others_bytes()

    @property
    def _budget_bytes(self) -> int | None:
        return self._planner.whole_bytes

    @property
    def _is_share(self) -> bool:
        return self._planner.budget.kind == "share"

    @property
    def _kind(self) -> tuple[object, ...]:
        """Equal for passes whose smallest plans need the same room."""
        return self.shapes, self._task is None, self.adds_gradients

    @property
    def _is_foreseen(self) -> bool:
        """Whether a recent step had a pass at this position."""
        return self._position is not None and self._position < len(self._ledger.forecast.demands)

    @property
    def _is_followed(self) -> bool:
        """Whether its forward pass is running, and a further one is expected."""
        position, expected = self._position, len(self._ledger.forecast.demands)
        return position is not None and position + 1 < expected and not self._passes

    @property
    def _coming_bytes(self) -> int:
        """The gradients that the later passes will have made when this one's backward runs."""
        ledger = self._ledger
        is_due = self._is_followed and not ledger.gradient_bytes
        return ledger.forecast.gradient_bytes if is_due else 0


def _leave(claim: weakref.ref[Claim], _checkpoints: object) -> None:
    if (alive := claim()) is not None:
        alive.leave()


def _total_bytes(storages: Counted) -> int:
    return sum(nbytes for _, nbytes in storages)
