"""The plan of a recorded step for one set of sizes."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property

from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.opaque import Kind
from autoremat.cost.reserve import Reserve, current_reserve
from autoremat.offload.transfers import Transfer
from autoremat.plan.plan import Plan
from autoremat.planning.planner import Planner
from autoremat.planning.portion import Portion
from autoremat.run.recorded.orders import Orders
from autoremat.run.recorded.outline import Outline
from autoremat.solve.problem import Problem

_LENT = "This step is an earlier one with calls left out. It runs under that one's plan."


@dataclass(frozen=True)
class Unmeasured:
    """A node whose memory is a guess, or is scaled from other sizes."""

    name: str
    module: str
    kind: Kind
    others_bytes: int
    """What the plan holds while the node runs, apart from what that allocates."""
    unplanned_bytes: int
    """The same without a plan."""


@dataclass(eq=False)
class Fit:
    """A step's plan for one set of sizes."""

    step: Outline
    inputs: Inputs
    sizes: tuple[int, ...]
    bare: Problem
    """The plan's problem without the reserve."""
    plan: Plan
    program: Orders
    numels: list[int]
    """How many elements each tensor that autograd saved has, with zero for a weight."""
    reserve: Reserve
    kinds: dict[int, Kind]
    """For the op of each custom backward, the key of its measurements at these sizes."""
    transfers: tuple[Transfer, ...] = ()
    unmeasured: dict[int, Unmeasured] = field(default_factory=dict)
    """By node, counted from the pass's first."""
    portion: Portion | None = None
    """The part of the budget for which it was made."""
    plain: bool = False
    """Whether autograd gets its tensors back, since there is no room for the tape's copies."""
    unexpected_bytes: int = 0
    """Of the outputs that the plan expects no gradient for."""
    outdated: bool = False
    absent: frozenset[int] = frozenset()
    """For a pass that runs under a longer one's plan, the handles that it does not have."""
    stand_in_bytes: int = 0
    """What such a pass holds in place of the values that it did not make."""

    def can_be_lent(self, planner: Planner) -> bool:
        """Whether the plan still holds as it was made, so that a shorter pass can rely on it."""
        is_settled = not (self.plain or self.unmeasured or self.outdated or self.step.outdated)
        is_settled &= not self.transfers  # they are timed for the whole step
        return is_settled and (self.portion, self.reserve) == (planner.portion, current_reserve())

    def slack_bytes(self, planner: Planner) -> int:
        """What a pass may need beyond the plan's peak."""
        problem, schedule = self.plan.problem, self.plan.schedule
        return self.step.incoming_bytes(problem) + planner.rounding_bytes(problem, schedule)

    def has_room_for(self, nbytes: int, planner: Planner) -> bool:
        """Whether the budget leaves this much beside the plan. "min" leaves nothing."""
        return self.plan.peak_bytes <= (planner.room_bytes(self.slack_bytes(planner) + nbytes) or 0)

    def needs_no_review(self, room_bytes: int) -> bool:
        """Whether a pass keeps to the budget even if the plan's assumptions are wrong."""
        dropped_bytes = sum(self.sizes[index] for index in self.step.ending.dropped)
        spare_bytes = max(0, room_bytes - self.plan.peak_bytes)
        return not self.unmeasured and 2 * self.unexpected_bytes + dropped_bytes <= spare_bytes

    @cached_property
    def lent_plan(self) -> Plan:
        """The plan as a shorter pass shows it."""
        return replace(self.plan, notes=(*self.plan.notes, _LENT))

    @cached_property
    def keep(self) -> frozenset[int]:
        """The slots to hold from the moment they are made."""
        return self.program.keep | self.step.ending.until_return | set(self.step.sources.pins)

    @cached_property
    def departures(self) -> dict[int, int]:
        """For each slot that goes to the host, the entry before which it has left the device."""
        ops = list(self.step.entry_of)
        return {self.step.slots[x.tensor]: bisect_right(ops, x.released) for x in self.transfers}

    @cached_property
    def made_bytes(self) -> list[int]:
        """What each entry allocates for its results."""
        problem = self.plan.problem
        ops = (problem.ops[index] for index in self.step.entry_of)
        return [
            sum(problem.tensor_bytes[t] for t in op.outputs[len(op.overwrites) :]) for op in ops
        ]

    @cached_property
    def needs_bytes(self) -> list[int]:
        """What each entry allocates, with its workspace and what other libraries hold."""
        ops = (self.plan.problem.ops[index] for index in self.step.entry_of)
        pairs = zip(ops, self.made_bytes, strict=True)
        return [self.step.standing_bytes + op.workspace_bytes + made for op, made in pairs]
