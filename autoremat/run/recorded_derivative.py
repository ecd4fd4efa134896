"""Records a backward pass with `create_graph=True` through a traced step, if it does not trace.

The second derivative of a group norm, for one, traces only at a fixed size. The model's graph and
the backward pass through it then run on the tape, as the forward pass of one recorded step.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autoremat.compat._autograd import in_full_backward
from autoremat.planning.portion import saved_bytes
from autoremat.run.ledger import Costing
from autoremat.run.recorded import Reach, Recorded
from autoremat.run.recorded.running import running_pass
from autoremat.run.reforward import Reforward
from autoremat.run.session import Session

if TYPE_CHECKING:
    from autoremat.run.graph import Terms
    from autoremat.run.passes import TracedPass
    from autoremat.run.recorded.passes import RecordedPass

_NOTES = ("The backward pass with create_graph=True does not trace, and is recorded.",)


def recorder_for(session: Session) -> Recorded:
    """Records `function()` when called with `(function, *tensors)`. The tensors give it the sizes
    by which it finds the plans of earlier steps."""
    return Recorded(session, lambda function, *_tensors: function(), Reach.RETURNED)


class RecordedDerivative:
    """The recorded step, as a member of the traced pass's `Family`. Its graph keeps it alive."""

    def __init__(self, state: TracedPass, given: Sequence[Tensor]) -> None:
        self.family, self.order = state.family, 0
        self._state, self._held_bytes = state, state.family.make_room(given)
        self._run: weakref.ref[RecordedPass] | None = None
        self._gradients: list[weakref.ref[Tensor]] = []

    def run(self, again: Reforward) -> list[Tensor | None]:
        if running_pass() is not None:  # the caller is being recorded, and this with it
            return again.run()

        def step() -> list[Tensor | None]:
            self._run = None if (run := running_pass()) is None else weakref.ref(run)
            return again.run()

        def start(terms: Terms) -> Any:
            with terms.restored(self._held_bytes):
                arguments = step, *again.inputs, *again.given.values()
                recorded = terms.graph.derivatives.recorded
                return in_full_backward(lambda: recorded(arguments, {}, _NOTES))

        found: list[Tensor | None] = self._state.planned(start)
        self._gradients = [weakref.ref(x) for x in found if x is not None]
        return found

    def join(self) -> None:
        """Count against the model's budget until the last backward pass."""
        state, gradients = self._state, self._alive()
        plan = state.graph.session.latest
        nodes: list[Any] = [x.grad_fn for x in gradients if x.grad_fn]
        if not (plan and nodes and (run := self._pass())):
            return
        for node in nodes:
            node.metadata[RecordedDerivative] = self
        if claim := state.claim:
            needed_bytes = state.graph.session.planner.needed_bytes(plan.peak_bytes)
            saved = functools.partial(saved_bytes, plan.problem)
            run.claim = claim
            claim.join(run, Costing(plan, plan.budget_bytes - needed_bytes, 0, saved), gradients)
        live = state.inputs.live
        self.family.add(self, sum(live[index].nbytes for index in state.graph.outputs.trainers))

    def shed(self) -> None:
        if run := self._pass():
            run.shed()

    def leave_free(self, nbytes: int) -> None:
        if run := self._pass():
            run.reserve_more(nbytes)

    def least_bytes(self) -> int:
        """What stays once it is shed: the gradients that the caller holds."""
        return sum(gradient.nbytes for gradient in self._alive())

    def _pass(self) -> RecordedPass | None:
        return None if self._run is None else self._run()

    def _alive(self) -> list[Tensor]:
        return [x for x in (reference() for reference in self._gradients) if x is not None]
