"""One forward pass of a traced step, and what it keeps for its backward passes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from autoremat.capture.graphs.derivatives import Derivative
from autoremat.capture.graphs.outputs import Seeds
from autoremat.codegen.regions import DRAWS
from autoremat.compat import _autograd, _torch, gradient_hooks
from autoremat.run.autograd import join
from autoremat.run.backward import Backward, Receipt
from autoremat.run.checkpoints import CLEARED
from autoremat.run.draws import Draws
from autoremat.run.executors import run_region
from autoremat.run.higher_order import Ahead, Family
from autoremat.run.inputs import SavedInputs, modified
from autoremat.run.ledger import Claim, Costing
from autoremat.run.programs import Prepared, Usage

if TYPE_CHECKING:
    from autoremat.run.graph import Terms
    from autoremat.run.recorded.passes import RecordedPass

Result = TypeVar("Result")


class TracedPass:
    """Runs one forward pass, and holds what its backward passes need.

    Only its autograd nodes refer to it strongly, so it is freed with the model's outputs.
    """

    def __init__(self, terms: Terms, prepared: Prepared, draws: Draws) -> None:
        self.terms, self.prepared, self.graph = terms, prepared, terms.graph
        self.host: RecordedPass | None = None
        """The recorded pass of which this is one segment, and which has to live as long."""
        self.draws = draws
        self.family, self.order = Family(self), 0
        """The passes that `create_graph=True` ties this one to, and its place among them."""
        self.ahead: weakref.ref[Ahead] | None = None
        self._inputs: SavedInputs | None = None
        self.kept: dict[str, Any] | None = None
        """The tensors saved for backward. None once a backward pass has taken them, or after
        `shed`."""
        self.nodes: dict[int, weakref.ref[Any]] = {}
        """The autograd node of each differentiable output."""
        self.thread = threading.get_ident()
        """The thread that has numbered its nodes."""
        self.freed: set[int] = set()
        """The outputs through which no further backward pass can go."""
        self.receipts = weakref.WeakValueDictionary[tuple[int, ...], Receipt]()
        self.claim: Claim | None = None
        """Its part of a budget that other passes may share."""
        self._read_outputs: list[tuple[int, Tensor, int]] = []
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._backwards: dict[int, Backward] = {}
        self._is_first_backward = self._has_room = True
        self._more_bytes = 0

    @property
    def inputs(self) -> SavedInputs:
        if self._inputs is None:
            raise RuntimeError(CLEARED)
        return self._inputs

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        graph, runnable = self.graph, self.prepared.runnable
        program, kept = runnable.program, {DRAWS: self.draws.made}
        outputs = run_region(program.forward, kept, [*inputs, *program.constants])
        outputs = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in outputs]
        if not graph.outputs.order:
            return outputs
        self._inputs = SavedInputs(inputs, self.prepared, graph.has_rerun or not graph.passes)
        self.kept = kept
        read = program.kept_outputs
        self._read_outputs = [(i, outputs[i], _torch.version(outputs[i])) for i in read]
        self._storages = {i: weakref.ref(outputs[i].untyped_storage()) for i in runnable.made}
        self.graph.session.in_flight.add(self)
        return join(self, outputs)

    def join(self, claim: Claim, outputs: Sequence[Any]) -> None:
        """Enter this pass in the ledger, where it counts against the budget until its backward
        pass."""
        terms, prepared = self.terms, self.prepared
        programs = self.graph.programs(terms.usage, self.inputs.live)
        saved_bytes = functools.partial(programs.saved_bytes, terms.sizes)
        standing_bytes = prepared.plan.problem.reserved_bytes - terms.reserve.lasting_bytes
        costing = Costing(prepared.plan, prepared.spare_bytes, standing_bytes, saved_bytes)
        self.claim = claim
        claim.join(self, costing, [outputs[at] for at in prepared.runnable.made])

    def planned(self, attempt: Callable[[Terms], Result]) -> Result:
        """Calls `attempt` with terms whose budget is what the model's other passes now leave."""
        if self.claim is None:
            return attempt(self.terms)
        terms, planner = self.terms, self.graph.session.planner
        return self.claim.planned(
            lambda: attempt(replace(terms, budget_bytes=planner.budget_bytes))
        )

    def held_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.storages())

    def storages(self) -> set[torch.UntypedStorage]:
        parts = [self.kept or {}, *(backward.kept for backward in self._backwards.values())]
        values = (value for kept in parts for value in kept.values())
        return {x.untyped_storage() for x in values if isinstance(x, Tensor)}

    def shed(self) -> None:
        """Keep only the inputs. The backward pass then runs the forward pass again.

        If the caller has overwritten an input, as `x += model(x)` does, that is not possible.
        """
        if self._inputs and self._inputs.is_overwritten():
            return
        self._take_kept()
        if self._inputs:
            self._inputs.guard(self.prepared.runnable.exposed)

    def reserve_more(self, lasting_bytes: int) -> None:
        """Leave this much more free until the backward pass ends, or raise `BudgetError`."""
        prepared, more_bytes = self.prepared, self._more_bytes + lasting_bytes
        if more_bytes > prepared.spare_bytes and self._inputs:
            held_bytes = lasting_bytes + self.outside_bytes()
            self._rerun(self.terms.usage, held_bytes)
            self.shed()
        self._more_bytes = more_bytes
        self.family.hold(lasting_bytes)

    def take_ahead(self, asked: Derivative | None) -> list[Tensor | None] | None:
        """The gradients that the forward pass has computed already, if they are those `asked`."""
        ahead = self.ahead and self.ahead()
        return ahead.take(asked) if ahead else None

    def leave_free(self, nbytes: int) -> None:
        """Like `reserve_more` for a pass that is shed, which is planned when backward comes."""
        self._more_bytes += nbytes

    def least_bytes(self) -> int:
        """What this pass still holds after `shed`: its live outputs, and its copies of inputs."""
        copied_bytes = self._inputs.copied_bytes if self._inputs else 0
        return self.outside_bytes() - self._more_bytes + copied_bytes

    def clear(self) -> None:
        self.kept, self._inputs, self._read_outputs = None, None, []
        self.draws, self._backwards, self.host = Draws(), {}, None

    def backward(self) -> Backward:
        """The state of the backward pass that is running."""
        task = _torch.graph_task_id()
        if (found := self._backwards.get(task)) is None:
            live = self.inputs.live
            if self.host:
                self.host.start_backward()
            if self.claim:
                beside_bytes = self.outside_bytes() if self.kept is None else self._more_bytes
                self._has_room = self.claim.start_backward(
                    self.prepared.needed_bytes + beside_bytes
                )
            gradient_hooks.observe(live[index] for index in self.graph.leaves)
            # No cycle, so that a backward pass which fails leaves nothing for the collector.
            found = self._backwards[task] = Backward(weakref.proxy(self))
            _torch.after_backward(functools.partial(self._end_backward, task))
        return found

    def resume(self, seeds: Seeds) -> tuple[Prepared, dict[str, Any], list[Any]]:
        """The plan that serves these seeds, the saved tensors for it, and the regions' inputs.

        The forward pass runs again if the first plan does not serve, or its tensors are gone.
        """
        graph, prepared, saved = self.graph, self.prepared, self.inputs
        usage = self.terms.usage._replace(seeds=seeds, swapped=saved.swapped())
        is_first, self._is_first_backward = self._is_first_backward, False
        kept = self._take_kept()
        crowded = not self._has_room or self.outside_bytes() > prepared.holdable_bytes
        if is_first and not graph.by_products.held:
            held_bytes = self._by_product_bytes(kept or {})
            graph.by_products.held = held_bytes > 0
            crowded |= bool(usage.unheld) and held_bytes + self._more_bytes > prepared.spare_bytes
        if kept is None or crowded or not self.terms.serve(usage):
            kept, graph.has_rerun = None, True
            prepared = self._rerun(usage, self.outside_bytes())
        elif self.claim:
            self.claim.note(prepared.plan, prepared.spare_bytes)
        program = prepared.runnable.program
        saved.require_same_contents(program.rereads if kept else program.forward.reads)
        if _autograd.retains_graph():
            saved.guard(self.prepared.runnable.exposed)
        further = *map(saved.present, usage.swapped), *program.constants
        if kept is None:
            kept = {DRAWS: self.draws.made}
            run_region(program.forward, kept, [*saved.for_rerun(program.forward.reads), *further])
        if is_first and not graph.outputs.serves(self.terms.usage.seeds, seeds):
            graph.seeds = seeds
        return prepared, kept, [*saved.values, *further]

    def _rerun(self, usage: Usage, held_bytes: int) -> Prepared:
        """A plan that runs the forward pass again, with room for `held_bytes` beside it."""
        claim, live, planner = self.claim, self.inputs.live, self.graph.session.planner
        if claim and claim.adds_gradients and not (self._has_room and planner.whole_bytes):
            usage = usage._replace(released=self.graph.trained)
        prepared = self.planned(lambda terms: terms.rerun(self.prepared, usage, live, held_bytes))
        if claim:
            beside_bytes = held_bytes if prepared is self.prepared else 0
            claim.note(prepared.plan, prepared.spare_bytes, beside_bytes)
        return prepared

    def delivered(self, backward: Backward) -> None:
        """The last gradient has been handed over, so the passes before this one get its room."""
        if self.claim and not (self.claim.is_alone or backward.retained):
            self._end_backward(_torch.graph_task_id(), retained=False)

    def _take_kept(self) -> dict[str, Any] | None:
        """Hands over the saved tensors. Returns None if they are gone, or cannot be used.

        They cannot if the caller has edited an output among them that eager did not save.
        """
        edited = {at for at, x, version in self._read_outputs if _torch.version(x) != version}
        if not edited.isdisjoint(self.prepared.runnable.saved):
            raise modified("an output of the model")
        kept, self.kept, self._read_outputs = self.kept, None, []
        return None if edited else kept

    def outside_bytes(self) -> int:
        """What a rerun must leave room for: the outputs that are still held, and `reserve_more`."""
        storages = {ref() for ref in self._storages.values()}
        return self._more_bytes + sum(storage.nbytes() for storage in storages if storage)

    def _by_product_bytes(self, kept: dict[str, Any]) -> int:
        """The size of the outputs beside the losses that the caller still holds.

        That shows in a storage that has more tensors than those in `kept`.
        """
        positions = self.graph.by_products.positions(self.terms.usage.seeds)
        storages = {x for at in positions if (x := self._storages[at]()) is not None}
        tensors = (x for x in kept.values() if isinstance(x, Tensor)) if storages else ()
        own = {id(y): y for x in tensors for y in (x, _torch.view_base(x))}
        uses = Counter(x.untyped_storage() for x in own.values())
        return sum(x.nbytes() for x in storages if _torch.tensor_count(x) > uses[x])

    def _end_backward(self, task: int, retained: bool) -> None:
        backward, outputs = self._backwards.pop(task, None), self.graph.outputs
        if backward is None or retained:
            return
        freed = self.freed = self.freed | backward.arrived
        self.host = None
        if all(at in freed or not freed.isdisjoint(outputs.upstream[at]) for at in outputs.order):
            self.clear()
