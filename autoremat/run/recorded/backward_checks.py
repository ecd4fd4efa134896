"""Checks what a plan assumed against the real backward pass, before the budget can break.

A plan is made when the forward pass ends, and cannot know which outputs the caller will keep or
send gradients into, or what a custom backward will allocate. When the backward pass shows that it
was wrong, the plan is revised, or `BudgetError` is raised while the budget still holds.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from autoremat.capture.tape import opaque
from autoremat.capture.tape.opaque import Allocations, Watch
from autoremat.capture.tape.roots import Node, dependencies
from autoremat.compat import _torch, gradient_hooks
from autoremat.compat._autograd import is_partial_backward, retains_graph
from autoremat.cost.reserve import Reserve, reserving
from autoremat.errors import BudgetError, module_phrase
from autoremat.planning.planner import Planner
from autoremat.run.ledger import Claim
from autoremat.run.recorded.ending import Remains, Start, Turn
from autoremat.run.recorded.fit import Fit, Unmeasured
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.recorded.plan_search import PlanSearch, Recording
from autoremat.run.unplanned import allow_unplanned_graph
from autoremat.support.undo import locked


class Review:
    """The checks for one forward pass. It refers to that pass, its tensors and its nodes weakly."""

    def __init__(self, run: RecordedPass, recording: Recording, fit: Fit, remains: Remains) -> None:
        self._run, self._recording, self._fit = weakref.ref(run), recording, fit
        self._session, self._nodes, self._hooked = recording.session, remains.nodes, remains.hooked
        self._outputs, self._expected = remains.outputs, {x.edge for x in remains.turn.starts}
        self._dropped = [weakref.ref(remains.storages[i]) for i in fit.step.ending.dropped]
        self._task: int | None = None
        self._taken_bytes = fit.stand_in_bytes
        """What the caller holds in the room that the plan had to spare."""
        this = weakref.ref(self)
        for node in remains.output_nodes:
            node.register_prehook(functools.partial(_entering, this))
        for number, each in fit.unmeasured.items():
            begin = functools.partial(_if_alive, this, Review._begin_watch, number)
            end = functools.partial(_if_alive, this, Review._measured, each)
            opaque.watch(remains.turn.own_nodes[number], begin, end)

    def reserve_more(self, lasting_bytes: int) -> None:
        """Leave this much more room until the backward pass ends, or raise `BudgetError`."""
        self._revise(Reserve(lasting_bytes=lasting_bytes), [])

    def allow_for_copies(self) -> None:
        """Leave room for a copy of each tensor that a node opens and that is held beyond it."""
        fit, saved = self._fit, self._fit.step.ending.saved
        held = ({saved[h] for h in stage.handles} - {*stage.drops} for stage in fit.program.stages)
        totals = (sum(fit.sizes[slot] for slot in slots if slot is not None) for slots in held)
        if copied_bytes := max(totals, default=0):
            self.reserve_more(copied_bytes)

    def enter(self) -> None:
        """A backward pass is about to run the node of an output."""
        run, first = self._run(), self._task is None
        if run is None or self._task == _torch.graph_task_id():
            return
        self._task = _torch.graph_task_id()
        gradient_hooks.observe(self._hooked)
        run.verify_sources()
        if run.claim is not None:
            self._claim_room(run.claim)
        if torch.is_grad_enabled():
            allow_unplanned_graph(self._session, self._fit.plan, "the model does not trace whole")
        else:
            self._check_assumptions(first)

    def _claim_room(self, claim: Claim) -> None:
        """Plan again if the model's other passes and their gradients leave too little."""
        if not claim.start_backward(self._needed_bytes()):
            self._revise(Reserve(), [])
        claim.note(self._fit.plan, self._fit.plan.budget_bytes - self._needed_bytes())

    def _needed_bytes(self) -> int:
        plan, slack_bytes = self._fit.plan, self.slack_bytes + self._taken_bytes
        needed_bytes = self._session.planner.needed_bytes(plan.peak_bytes, slack_bytes)
        return min(needed_bytes, plan.budget_bytes)

    def _check_assumptions(self, first: bool) -> None:
        surprising = any(x.edge not in self._expected for x in self._outputs)
        split = first and retains_graph() and is_partial_backward()
        entrances = self._entrances() if surprising or split else {}
        roots = self._unexpected_roots(entrances)
        held_bytes = sum(x.nbytes() for x in (ref() for ref in self._dropped) if x is not None)
        self._dropped = []
        if split_bytes := self._split_bytes(entrances.values()) if split else 0:
            self._raise_share(self._fit.plan.baseline_peak_bytes + split_bytes)
        if roots or held_bytes or split_bytes:
            self._revise(Reserve(0, held_bytes + split_bytes, split_bytes), roots)

    def _entrances(self) -> dict[tuple[int, int], Node]:
        """The edges through which the running backward pass enters this pass's nodes."""
        edges = [edge for edge in _torch.backward_roots() if edge[0] is not None]
        outside = dependencies((node for node, _ in edges), lambda node: not self._owns(node))
        edges += [edge for node in outside if not self._owns(node) for edge in node.next_functions]
        first = self._nodes.start
        return {(_torch.sequence_number(x) - first, at): x for x, at in edges if self._owns(x)}

    def _raise_share(self, baseline_bytes: int) -> None:
        """A share is of the first step's unplanned peak, which may turn out larger than planned."""
        session, planner = self._session, self._session.planner
        if planner.budget.kind != "share" or session.stats.steps > 1 or session.latest is None:
            return
        budget_bytes = int(planner.budget.amount * baseline_bytes)
        if planner.budget_bytes is not None and budget_bytes > planner.budget_bytes:
            planner.budget_bytes = budget_bytes
            session.latest = replace(
                session.latest, budget_bytes=budget_bytes, baseline_peak_bytes=baseline_bytes
            )

    def _unexpected_roots(self, entrances: dict[tuple[int, int], Node]) -> list[tuple[Node, Start]]:
        """The outputs that get a gradient, if the plan did not expect them all."""
        found = {at: x for at, x in enumerate(self._outputs) if x.edge in entrances}
        unexpected = {at for at, x in found.items() if x.edge not in self._expected}
        if not unexpected:
            return []
        self._recording.expectation.positions |= unexpected
        self._expected = {x.edge for x in found.values()}
        return [(entrances[x.edge], x) for x in found.values()]

    def _split_bytes(self, starts: Iterable[Node]) -> int:
        """A pipeline schedule skips the weights at first, and its hooks keep gradients for them."""
        held_bytes = 0
        for node in filter(self._owns, dependencies(starts, self._owns)):
            forks = sum(child is not None for child, _ in node.next_functions) > 1
            if forks and any(map(is_the_callers, _torch.prehooks(node))):
                wanted = (
                    _torch.expected_gradient(node, i) for i in range(_torch.input_count(node))
                )
                held_bytes += sum(math.prod(x.shape) * x.dtype.itemsize for x in wanted)
        return held_bytes

    def _owns(self, node: Node | None) -> bool:
        return node is not None and _torch.sequence_number(node) in self._nodes

    def _revise(self, more: Reserve, roots: list[tuple[Node, Start]]) -> None:
        run, fit, taken_bytes = self._run(), self._fit, self._taken_bytes + more.lasting_bytes
        assert run is not None
        beside_bytes = taken_bytes + self._others_bytes()
        if not roots and fit.has_room_for(beside_bytes, self._session.planner):
            self._taken_bytes = taken_bytes
            return
        reserve = replace(
            fit.reserve,
            lasting_bytes=fit.reserve.lasting_bytes + taken_bytes,
            unplanned_bytes=fit.reserve.unplanned_bytes + more.unplanned_bytes,
        )
        ending = fit.step.ending
        turn = Turn(self._nodes, roots, ending.results | frozenset(fit.step.sources.pins))
        search = PlanSearch(self._recording, run, turn, ending)
        revise = functools.partial(locked, self._session.lock, search.revise, fit)
        if run.claim is not None:
            revise = functools.partial(run.claim.planned, revise)
        with reserving(reserve), _torch.no_function_modes():
            self._fit = opaque.unwatched(revise)
        self._taken_bytes = 0
        run.follow(self._fit.program)

    @property
    def slack_bytes(self) -> int:
        """What the pass may need beyond its plan's peak."""
        return self._fit.slack_bytes(self._session.planner)

    def _others_bytes(self) -> int:
        """What the model's other waiting passes hold."""
        run = self._run()
        return run.claim.others_bytes() if run is not None and run.claim is not None else 0

    def _begin_watch(self, number: int) -> Watch | None:
        if (each := self._fit.unmeasured.get(number)) is None or torch.is_grad_enabled():
            return None
        planner, shed_bytes = self._session.planner, 0

        def free_bytes() -> int:
            whole_bytes = planner.budget_bytes
            budget_bytes = (
                whole_bytes - self._others_bytes() if whole_bytes else self._fit.plan.budget_bytes
            )
            return budget_bytes + shed_bytes - each.others_bytes - self._taken_bytes

        def make_room(needed_bytes: int) -> int | None:
            nonlocal shed_bytes
            self._raise_share(each.unplanned_bytes + needed_bytes)
            if needed_bytes > free_bytes() and (run := self._run()) is not None:
                shed_bytes += run.shed()
                if run.claim is not None:
                    run.claim.make_room(
                        each.others_bytes + self._taken_bytes + needed_bytes - shed_bytes
                    )
            if planner.budget_bytes is None:  # "min" takes what it then needs
                return None
            if needed_bytes > free_bytes():
                self._measured(each, Allocations(unmet_bytes=needed_bytes))
                raise _refusal(each, needed_bytes - free_bytes(), planner)
            return free_bytes()

        usage = self._recording.usages.get(each.kind)  # of a like node, earlier in this pass
        if usage is not None and usage.peak_bytes <= free_bytes():
            return None
        return Watch(self._fit.step.costs, free_bytes(), make_room)

    def _measured(self, each: Unmeasured, usage: Allocations) -> None:
        fit, session = self._fit, self._session
        self._recording.usages.note(each.kind, usage)
        self._raise_share(each.unplanned_bytes + usage.peak_bytes)
        fit.outdated, fit.step.outdated = True, fit.step.outdated or fit.step.has_guesses
        needed_bytes = session.planner.needed_bytes(each.others_bytes + usage.peak_bytes)
        plan = session.latest
        if session.planner.budget_bytes is None and plan and needed_bytes > plan.budget_bytes:
            session.latest = replace(plan, budget_bytes=needed_bytes)  # "min" is what it takes


def _entering(review: weakref.ref[Review], _gradients: Any) -> None:
    if not torch.compiler.is_compiling():
        _if_alive(review, Review.enter)


def _if_alive(review: weakref.ref[Review], method: Callable[..., Any], *args: Any) -> Any:
    return None if (alive := review()) is None else method(alive, *args)


def is_the_callers(hook: Any) -> bool:
    return not getattr(hook, "func", hook).__module__.startswith("autoremat.")


def _refusal(each: Unmeasured, missing_bytes: int, planner: Planner) -> BudgetError:
    where = module_phrase(each.module)
    return planner.refuse_work(
        f"The custom backward `{each.name}` in {where}",
        (planner.budget_bytes or 0) + missing_bytes,
        "It may need more still, which could not be known before it ran. This backward pass was "
        'stopped, so clear its gradients. Raise the budget, use "min" or shrink the batch.',
    )
