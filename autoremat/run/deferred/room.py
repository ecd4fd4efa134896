"""The memory that one call of a model leaves for the work on its deferred logits."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from autoremat.budget import format_bytes
from autoremat.capture.tape.origin import Origins
from autoremat.compat import _torch
from autoremat.cost.reserve import NO_RESERVE, Reserve
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.run.deferred.heads import Head, reserve_for
from autoremat.run.recorded.running import running_pass

if TYPE_CHECKING:
    from autoremat.run.deferred.deferral import Deferral
    from autoremat.run.deferred.terms import Leaf

Result = TypeVar("Result")

_LEARNT_SHARE = 0.85  # of the free bytes: a later plan can surely reserve that much


class Room:
    """Accounts for the memory of the work on one call's deferred logits.

    A room is open until the backward pass ends, or under `no_grad` until the call returns. While it
    is open, work over the budget raises `BudgetError`. Afterwards, and with "min", such work runs
    at its lowest peak.
    """

    def __init__(self, deferral: Deferral, heads: Iterable[Head] = ()) -> None:
        self.deferral, self.session = deferral, deferral.session
        self.heads = list(heads)
        self.training = torch.is_grad_enabled()
        self.hooks = _torch.innermost_hooks()
        """The saved-tensor hooks around the model's call."""
        self.peak_bytes = self.unplanned_bytes = 0
        """The peak so far of the work and the step together, and the work's own peak in eager."""
        self.has_loss = False
        """Whether a differentiable scalar has been computed from its heads."""
        self.early_gradients: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The gradients that were computed along with such a scalar, before `backward()`."""
        self.line = ""
        """The caller's line that last needed a value."""
        self._plan: Plan | None = None
        self._claim = self.session.claim
        self._reserve = NO_RESERVE
        self._standing_bytes = 0
        self._closed_in: int | None = None
        self._inside = running_pass()
        self._body: Callable[[], Any] = lambda: None
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._weights: weakref.WeakSet[Leaf] = weakref.WeakSet()
        self._lasting: dict[Hashable, int] = {}

    def begin(self, plan: Plan, reserve: Reserve, body: Any, outputs: Iterable[Any]) -> None:
        """Note that the forward pass has ended. `body` holds what its backward pass needs."""
        self._plan, self._reserve, self._inside = plan, reserve, None
        self._standing_bytes = plan.problem.reserved_bytes - reserve.lasting_bytes
        self._body = weakref.ref(body)
        self.deferral.lasting_bytes = self.lasting_bytes
        self.hold(outputs)
        self._require(self.peak_bytes, "The model's work on its logits")
        if not self.training:
            self.close()

    @property
    def open(self) -> bool:
        return self._closed_in is None or self._closed_in == _torch.graph_task_id() >= 0

    def close(self) -> None:
        """Note that the step is over, or will be when the running backward pass ends."""
        self._closed_in, self._inside = _torch.graph_task_id(), None
        if not self.training:
            self.deferral.unread(self)

    def hold(self, tensors: Iterable[Any]) -> None:
        """Count these tensors for as long as they live."""
        plain = [x for x in tensors if type(x) is Tensor and x.layout is torch.strided]
        self._storages.update(x.untyped_storage() for x in plain)
        if self._claim and self.open:
            self._claim.hold(plain)

    def hold_weight(self, leaf: Leaf) -> None:
        """Count a weight's snapshot, for as long as it lives and is a copy."""
        self._weights.add(leaf)

    @property
    def is_forward_running(self) -> bool:
        return self.open and self._plan is None

    @property
    def own_bytes(self) -> int:
        """What the deferred work holds: its operands, its results and its copies of weights."""
        copied_bytes = sum(leaf.copied_bytes for leaf in self._weights)
        return copied_bytes + sum(storage.nbytes() for storage in self._storages)

    @property
    def lasting_bytes(self) -> int:
        return sum(self._lasting.values())

    @property
    def binds(self) -> bool:
        """Whether work over the budget must be refused now."""
        return self.open and self._is_counted and self._limit_bytes is not None

    @property
    def _is_counted(self) -> bool:
        """Whether the step's memory is known, from a plan or from a running recorded pass."""
        return self._plan is not None or self._inside is not None

    @property
    def _limit_bytes(self) -> int | None:
        return self.session.planner.budget_bytes if self.deferral.strict else None

    @property
    def _beside_bytes(self) -> int:
        """What the model's other waiting passes hold, unless the present limit allows for it."""
        claim, planner = self._claim, self.session.planner
        is_whole = planner.budget_bytes is not None and planner.budget_bytes == planner.whole_bytes
        return claim.others_bytes() if claim and self.open and is_whole else 0

    def make_room(self, needed_bytes: int) -> None:
        """Make other forward passes drop tensors, or a share grow, until the step has so much."""
        if self._claim and self.open:
            self._claim.make_room(needed_bytes)

    def held_bytes(self) -> int:
        """What the step and the deferred work hold together now."""
        own_bytes = self.own_bytes
        if self._inside is not None:
            return own_bytes + self._inside.forward_bytes()
        if self._plan is None:
            return own_bytes
        if self.training and not self.open:
            return own_bytes + self._plan.trainable_bytes
        body = self._body()
        return own_bytes + self._standing_bytes + (body.held_bytes() if body else 0)

    def free_bytes(self) -> int:
        """What is left of the budget. Where that is not known, what a plan would reserve."""
        budget_bytes = self.session.planner.budget_bytes or (self._plan and self._plan.budget_bytes)
        if budget_bytes and self._is_counted:
            return budget_bytes - self.held_bytes() - self._beside_bytes
        reserve = reserve_for(self.heads, budget_bytes or None)
        return reserve.turn_bytes + reserve.lasting_bytes

    def shed(self) -> None:
        """Make the model's step drop what it can compute again."""
        if self.open and (body := self._inside or self._body()):
            body.shed()

    def used(self, work_bytes: int) -> None:
        """Note the peak of work that is about to run."""
        if self.open and self._is_counted:
            self.peak_bytes = max(self.peak_bytes, self.held_bytes() + work_bytes)
            self._require(self.peak_bytes, "The work on the model's logits")

    def keep(self, what: Hashable, nbytes: int) -> None:
        """Make room for something that stays through the model's backward pass."""
        if not (self.open and self.training) or self._lasting.get(what, 0) >= nbytes:
            return
        before, lasting = self.lasting_bytes, self._lasting | {what: nbytes}
        more_bytes = sum(lasting.values()) - max(before, self._reserve.lasting_bytes)
        if more_bytes > 0 and self._plan is not None:
            self._make_lasting_room(more_bytes, nbytes)
        self._lasting = lasting
        self.deferral.lasting_bytes = self.lasting_bytes

    def _make_lasting_room(self, more_bytes: int, nbytes: int) -> None:
        if (body := self._body()) is None:
            return
        try:
            body.reserve_more(more_bytes)
        except BudgetError as error:
            what = f"Keeping {format_bytes(nbytes)} of logits or their gradients"
            raise self.refusal(what, self.session.planner.needed_after(error)) from None
        self._plan = self.session.latest

    def _require(self, needed_bytes: int, what: str) -> None:
        """Find room for this peak, or raise `BudgetError`. With "min", the plan's budget grows."""
        if self._limit_bytes is not None and needed_bytes + self._beside_bytes > self._limit_bytes:
            self.make_room(needed_bytes)
        plan, budget_bytes = self._plan, self._limit_bytes
        if self._claim and self.open:
            self._claim.note_work(needed_bytes)
        step_bytes = needed_bytes + self._beside_bytes
        is_over = budget_bytes is not None and step_bytes > budget_bytes
        if is_over and not self.session.planner.stretch_to(step_bytes):
            raise self.refusal(what, step_bytes)
        if plan is not None and needed_bytes > plan.budget_bytes:
            self._plan = self.session.latest = replace(plan, budget_bytes=needed_bytes)

    def refusal(self, what: str, needed_bytes: int) -> BudgetError:
        return self.session.planner.refuse_work(
            f"{what}, at {self.line or callers_line()},",
            needed_bytes,
            "Logits stay within a small budget while they are only reduced token by token, as by a "
            "loss, `log_softmax` and `gather`, or `argmax`. Read them whole after `backward()`, "
            "raise the budget, or shrink the batch.",
        )


def callers_line() -> str:
    return Origins(None).here()[1]


def within(rooms: tuple[Room, ...], what: str, attempt: Callable[[int | None], Result]) -> Result:
    """Call `attempt(free_bytes)` with what all the rooms have free.

    If it raises `BudgetError`, the steps drop what they can recompute, and it is called once more.
    """
    try:
        return attempt(_free_bytes(rooms))
    except BudgetError as error:
        needed_bytes = error.minimum_bytes
    for room in rooms:
        room.shed()
        room.make_room(room.held_bytes() + needed_bytes)
        if room.open:
            learnt_bytes = min(needed_bytes, int(_LEARNT_SHARE * room.free_bytes()))
            learnt_bytes = learnt_bytes if room.binds else needed_bytes
            room.deferral.turn_bytes = max(room.deferral.turn_bytes, learnt_bytes)
    for room in rooms:
        if room.binds and needed_bytes > room.free_bytes():  # a total may have more to give
            room.session.planner.stretch_to(needed_bytes + room.held_bytes())
    binding = tuple(room for room in rooms if room.binds)
    try:
        return attempt(_free_bytes(rooms, binding))
    except BudgetError as error:
        room = min(binding, key=Room.free_bytes)
        total_bytes = error.minimum_bytes + room.held_bytes() + _others_bytes(room, rooms)
        raise room.refusal(what, total_bytes) from None


def _free_bytes(rooms: tuple[Room, ...], counted: tuple[Room, ...] | None = None) -> int | None:
    """The least that any of the `counted` rooms has free.

    By default those are the open ones, if there are any: a student's, but not its teacher's.
    """
    counted = (tuple(room for room in rooms if room.open) or rooms) if counted is None else counted
    return min((room.free_bytes() - _others_bytes(room, rooms) for room in counted), default=None)


def _others_bytes(room: Room, rooms: tuple[Room, ...]) -> int:
    return sum(other.own_bytes for other in rooms if other is not room)
