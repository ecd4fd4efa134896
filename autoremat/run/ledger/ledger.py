"""The forward passes that await their backward pass, and the memory that they hold together."""

from __future__ import annotations

import functools
import gc
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from autoremat.budget import format_bytes
from autoremat.compat import _autograd, _torch
from autoremat.plan.plan import Plan
from autoremat.run.ledger.forecast import Demand, Forecast, unplanned_bytes
from autoremat.run.ledger.share import Share
from autoremat.run.ledger.tally import Tally

if TYPE_CHECKING:
    from autoremat.run.ledger.claim import Claim

_MOST_MISSED_STEPS = 2  # a pass that so many steps have left out is taken to be abandoned
_MOST_SHAPES = 256


class Ledger:
    """A step begins at the first forward pass after a backward pass, or when no pass is waiting.

    Nothing is counted while a step has only one pass.
    """

    def __init__(self) -> None:
        self.forecast, self.share = Forecast(), Share()
        self.demands: dict[Hashable, Demand] = {}
        """What the latest pass with inputs of each shape would take without a plan."""
        self.floors: dict[Hashable, int] = {}
        """The least room in which a pass has a plan, where a refusal has shown it."""
        self._claims: dict[Claim, None] = {}
        """The passes that await their backward pass, oldest first."""
        self._gradients: dict[int, int] = {}
        """By model, the bytes of the weight gradients that the step has made so far."""
        self._task: int | None = None
        self._running: Claim | None = None
        self._peak_bytes = self._needed_bytes = 0
        self._begin_step()

    @property
    def is_waiting(self) -> bool:
        """Whether the next forward pass continues a step."""
        return bool(self._claims) and not self._has_ended

    def held_bytes(self) -> int:
        """What the passes that await their backward pass hold now."""
        if not self.is_waiting:
            return 0
        self._count_all()
        return self.others_bytes(None)

    def described(self, plan: Plan, budget_bytes: int | None) -> Plan:
        """The latest pass's plan, with the figures of the whole step."""
        if self.refused_bytes and budget_bytes:
            return replace(plan, budget_bytes=budget_bytes, peak_bytes=self.refused_bytes)
        passes = list(self._served) if self._has_ended else self._waiting()
        if len(passes) < 2:
            if budget_bytes and self._is_divided:
                return replace(plan, budget_bytes=budget_bytes)
            return plan
        passes.sort(key=lambda claim: claim.nodes.start)
        fixed = format_bytes(sum(claim.demand.fixed_bytes for claim in passes))
        note = (
            f"The figures are those of {len(passes)} forward passes that share the budget. Their "
            f"inputs and outputs take {fixed}. The schedule is that of one of them."
        )
        return replace(
            plan,
            budget_bytes=budget_bytes or self._needed_bytes,
            peak_bytes=self._peak_bytes,
            baseline_peak_bytes=unplanned_bytes([claim.demand for claim in passes]),
            extra_seconds=sum(claim.extra_seconds for claim in passes),
            baseline_seconds=sum(claim.costing.plan.baseline_seconds for claim in passes),
            notes=(*plan.notes, note),
        )

    def admit(self) -> int | None:
        """A forward pass begins. Returns its position in the step, or None if it is alone."""
        if self._has_ended:
            self._end_step()
        elif not self._claims:
            self._begin_step()
        if not (self._claims or self.forecast.demands):
            return None
        self._is_divided = True
        self._count_all()
        return len(self._claims) - len(self._carried)

    def add(self, claim: Claim) -> None:
        self._claims[claim] = None
        if self._is_divided:
            self.count(claim)

    def remove(self, claim: Claim) -> None:
        self._claims.pop(claim, None)
        self._carried.pop(claim, None)
        self.uncount(claim)

    def uncount(self, claim: Claim) -> None:
        for table in (self._held, self._unplanned, self._outputs):
            table.pop(claim, None)

    def count_inputs(self, claim: Claim) -> None:
        """Count a pass's inputs. Those of the first are free, as they existed before the step."""
        is_first = next(iter(self._waiting()), claim) is claim
        for reference, nbytes in claim.inputs:
            if (storage := reference()) is not None:
                claim.fixed_bytes += self.tally.add(storage, 0 if is_first else claim.block(nbytes))

    def count(self, claim: Claim) -> None:
        """Note what a pass holds now."""
        if (checkpoints := claim.checkpoints()) is None or claim not in self._claims:
            return
        if claim not in self._held:
            self.count_inputs(claim)
            for reference, nbytes in claim.outputs:
                if (storage := reference()) is not None:
                    self.tally.add(storage, claim.block(nbytes))
            demand = self.demands[claim.shapes] = claim.demand
            self._unplanned[claim] = demand.saved_bytes + claim.costing.standing_bytes
            self._outputs[claim] = demand.output_bytes
        own = (x.nbytes() for x in checkpoints.storages() if x not in self.tally)
        self._held[claim] = claim.costing.standing_bytes + sum(map(claim.block, own))

    def others_bytes(self, claim: Claim | None) -> int:
        """All that the step holds, apart from what this pass's own plan counts."""
        held_bytes = sum(self._held.values()) + self.tally.total_bytes + self.gradient_bytes
        if claim is None:
            return held_bytes
        return held_bytes - self._held.get(claim, 0) - self.tally.bytes_of(claim.outputs)

    def others_unplanned_bytes(self, claim: Claim) -> int:
        held_bytes = sum(self._unplanned.values()) - self._unplanned.get(claim, 0)
        return held_bytes + self.tally.total_bytes - self.tally.bytes_of(claim.outputs)

    def others_output_bytes(self, claim: Claim) -> int:
        return sum(self._outputs.values()) - self._outputs.get(claim, 0)

    @property
    def gradient_bytes(self) -> int:
        return sum(self._gradients.values())

    @property
    def is_divided(self) -> bool:
        """Whether the step's passes are counted, because it has or expects several."""
        return self._is_divided

    def others(self, claim: Claim) -> list[Claim]:
        return [other for other in self._waiting() if other is not claim]

    def shed(self, claim: Claim, most_bytes: int) -> None:
        """Have the other passes drop their saved tensors until they hold at most so much."""
        if (excess_bytes := self.others_bytes(claim) - most_bytes) <= 0:
            return
        for other in self.others(claim):
            if self._held.get(other, 0) > other.costing.standing_bytes and other.shed():
                self.count(other)
                excess_bytes = self.others_bytes(claim) - most_bytes
            if excess_bytes <= 0:
                return

    def drop_abandoned(self) -> None:
        """Stop counting passes that are garbage, or that an earlier step's backward skipped."""
        gc.collect()
        if not (abandoned := [claim for claim in self._waiting() if claim.missed_steps]):
            return
        for claim in abandoned:
            claim.shed()
            self.remove(claim)
        self._gradients, self._running = {}, None
        self._clear_counts()
        self._count_all()

    def note_peak(self, peak_bytes: int, needed_bytes: int) -> None:
        self._peak_bytes = max(self._peak_bytes, peak_bytes)
        self._needed_bytes = max(self._needed_bytes, needed_bytes)

    def start_backward(self, claim: Claim) -> bool:
        """Returns whether this is the first pass that the running backward pass comes to."""
        task, last = _torch.graph_task_id(), self._running
        if is_first := task != self._task:
            self._task = task
            if not torch.is_grad_enabled():  # a pass that builds a graph is followed by another
                is_partial = _autograd.is_partial_backward()
                _torch.after_backward(functools.partial(self._end_backward, is_partial))
        self._claims[claim] = self._served[claim] = None
        self._running = claim
        if self._is_divided:
            self.count(claim)
            if last is not None and last is not claim:
                self._gradients[last.model] = last.costing.plan.trainable_bytes
                self.count(last)
        return is_first

    def _end_backward(self, is_partial: bool, retained: bool) -> None:
        if not (is_partial and retained):
            self._has_ended = True
            self._has_trained |= not is_partial
            for claim in self._served:
                claim.is_served = True

    def _end_step(self) -> None:
        served = sorted(self._served, key=lambda claim: claim.nodes.start)
        demands = [claim.demand for claim in served] if self._is_divided else []
        self.forecast.learn(demands if len(demands) > 1 else ())
        waiting = [claim for claim in self._waiting() if not claim.is_served]
        self.share.end_step(unplanned_bytes(demands) if waiting else None)
        for claim in waiting if self._has_trained and served else ():
            claim.missed_steps += claim.nodes.start < served[-1].nodes.start
            if claim.missed_steps >= _MOST_MISSED_STEPS:
                claim.shed()
        self._claims = {x: None for x in waiting if x.missed_steps < _MOST_MISSED_STEPS}
        self._begin_step()

    def _begin_step(self) -> None:
        self._carried = dict.fromkeys(self._claims)
        """The passes of earlier steps that are still waiting."""
        self._served: dict[Claim, None] = {}
        self._has_ended = self._has_trained = self._is_divided = False
        self._peak_bytes = self._needed_bytes = 0
        self.refused_bytes = 0
        """What the step needed, if it has been refused."""
        if all(claim.missed_steps for claim in self._claims):
            self._gradients, self._running = {}, None
        if len(self.demands) + len(self.floors) > _MOST_SHAPES:
            self.demands, self.floors = {}, {}
        self._clear_counts()

    def _clear_counts(self) -> None:
        self.tally = Tally()
        self._held: dict[Claim, int] = {}
        """What each pass keeps beside the tally's inputs and outputs."""
        self._unplanned: dict[Claim, int] = {}
        """What each would keep without a plan."""
        self._outputs: dict[Claim, int] = {}

    def _count_all(self) -> None:
        if len(self._held) < len(self._claims):
            for claim in self._waiting():
                self.count(claim)

    def _waiting(self) -> list[Claim]:
        """A copy of the claims, since the collector can remove one at any moment."""
        return list(self._claims)
