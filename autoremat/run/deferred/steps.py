"""Computes terms and their gradients, as a traced step in chunks unless they fit as they are."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.budget import Budget
from autoremat.compat import _torch
from autoremat.errors import BudgetError, Untraceable
from autoremat.planning.options import Options
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.recipe import Recipe
from autoremat.run.deferred.room import Room, within
from autoremat.run.deferred.terms import Leaf, Term, nbytes, walk
from autoremat.run.recorded import aside
from autoremat.run.session import Session
from autoremat.run.traced import Traced

log = logging.getLogger(__name__)

Node = Term | Leaf
Gradients = list[Tensor | None]

_MOST_STEPS = 64
_DERIVED_SHARE = 0.25  # of what is free, for a derivative of the head. The model's needs the rest
_WORTH_REPLANNING = 1.5  # how much more room there must be than a step was planned for


class HeadSteps:
    """One model's traced steps for the work on its heads, by recipe."""

    def __init__(self, options: Options) -> None:
        self._options = replace(options, budget=Budget("min"), saved=None, manual=None)
        self._steps: dict[Any, _HeadStep] = {}

    def get(self, recipe: Recipe, kind: Any, function: Callable[..., Any]) -> _HeadStep:
        step = self._steps.pop(key := (recipe.key, kind), None)
        self._steps[key] = step or _HeadStep(function, self._options)
        if len(self._steps) > _MOST_STEPS:
            del self._steps[next(iter(self._steps))]
        return self._steps[key]


class _HeadStep:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.session = Session(function, options.budget)
        self._traced = Traced(self.session, function, options)

    def __call__(self, inputs: Sequence[Any], free_bytes: int | None) -> list[Tensor]:
        """Run the step in `free_bytes`. The last plan is kept if it was made for a little less."""
        planner, last_bytes = self.session.planner, self.session.planner.budget_bytes
        if free_bytes and last_bytes and last_bytes <= free_bytes <= _WORTH_REPLANNING * last_bytes:
            with contextlib.suppress(BudgetError):
                return self._traced(tuple(inputs), {})
        planner.budget_bytes = None if free_bytes is None else max(free_bytes, 1)
        return self._traced(tuple(inputs), {})


def evaluate(
    terms: Sequence[Term],
    wanted: Sequence[Node] = (),
    seed: Tensor | None = None,
    given: Mapping[Term, Tensor] | None = None,
) -> tuple[list[Tensor], Gradients]:
    """The values of `terms`, and the gradients of the first of them for the `wanted` nodes.

    That term is a scalar, or else `seed` is its gradient and its value is not returned.
    """
    given = given or {}
    rooms = tuple(dict.fromkeys(room for term in terms for room in term.rooms))
    if _is_dry_run(terms):
        return _without_data(terms, wanted)
    with _undisturbed(), torch.set_grad_enabled(bool(wanted)):
        recipe = Recipe.of(terms, given.keys())
        inputs = [_input(node, given, wanted) for node in recipe.inputs]
        results = _results(recipe, inputs, seed, bool(wanted), rooms)
        gradients = _gradients(results[0], recipe, inputs, wanted) if wanted else []
    values = [result.detach() for result in results]
    for room in rooms:
        room.hold([*values, *gradients])
    return values, gradients


def differentiable_gradients(
    term: Term, wanted: Sequence[Node], seed: Tensor, given: Mapping[Term, Tensor]
) -> Gradients:
    """For `create_graph=True`, which runs in chunks too, and batched gradients, which do not."""
    recipe, create_graph = Recipe.of([term], given.keys()), torch.is_grad_enabled()

    def connected(node: Any) -> Any:  # an alias, so that the caller's hooks do not fire
        tensor = node.source if isinstance(node, Leaf) else given.get(node)
        return node if tensor is None else tensor.view_as(tensor)

    with _torch.no_autocast(), torch.enable_grad():
        inputs = list(map(connected, recipe.inputs))
        tensors = [inputs[recipe.inputs.index(node)] for node in wanted]
        if not _torch.is_batched(seed):
            with contextlib.suppress(Untraceable), _undisturbed():
                return _derived_in_chunks(recipe, (seed, *inputs), tensors, term.rooms)
        (result,) = recipe.function()(*inputs)
    return list(torch.autograd.grad(result, tensors, seed, None, create_graph, allow_unused=True))


def _derived_in_chunks(
    recipe: Recipe, arguments: Sequence[Any], tensors: list[Tensor], rooms: tuple[Room, ...]
) -> Gradients:
    """Differentiates a traced step with `create_graph=True`.

    Its last backward pass comes amid the model's, so its peak is set aside for the whole step.
    """
    function = _with_one_loss(recipe.function(), trains=True)
    step = rooms[0].deferral.steps.get(recipe, "derived", function)

    def run(limit_bytes: int | None) -> Gradients:
        (loss,) = step(arguments, limit_bytes)
        return list(torch.autograd.grad(loss, tensors, create_graph=True, allow_unused=True))

    def attempt(free_bytes: int | None) -> Gradients:
        with contextlib.suppress(BudgetError):
            return run(free_bytes and int(_DERIVED_SHARE * free_bytes))
        return run(None)

    for room in rooms:  # the model's own derivative repeats its forward pass in any case
        room.shed()
    gradients = within(rooms, "The work on the model's logits", attempt)
    plan = step.session.latest
    assert plan is not None
    _note(rooms, plan.budget_bytes, plan.baseline_peak_bytes)
    for room in rooms:
        room.keep(("derived", id(step)), plan.budget_bytes)
    return gradients


def _results(
    recipe: Recipe, inputs: list[Any], seed: Tensor | None, trains: bool, rooms: tuple[Room, ...]
) -> list[Tensor]:
    function = _with_one_loss(recipe.function(), trains)
    weights = (x for x in inputs if isinstance(x, Tensor) and x.requires_grad)
    whole_bytes = recipe.unchunked_bytes * (3 if trains else 1) + 2 * sum(x.nbytes for x in weights)
    whole_bytes += _casts_bytes(recipe, inputs)
    arguments = (seed, *inputs)

    def attempt(free_bytes: int | None) -> list[Tensor]:
        if whole_bytes > (free_bytes or 0) and not _is_wanted_whole(recipe, trains, rooms):
            step = rooms[0].deferral.steps.get(recipe, (trains, seed is None), function)
            try:
                results = step(arguments, free_bytes)
            except Untraceable:
                log.debug("the work on a deferred output does not trace", exc_info=True)
            else:
                plan = step.session.latest
                assert plan is not None
                _note(
                    rooms,
                    step.session.planner.needed_bytes(plan.peak_bytes),
                    plan.baseline_peak_bytes,
                )
                return results
            if free_bytes is not None:
                raise BudgetError("it cannot run in chunks", whole_bytes)
        _note(rooms, whole_bytes, 0)
        return function(*arguments)

    return within(rooms, "The work on the model's logits", attempt)


def _casts_bytes(recipe: Recipe, inputs: list[Any]) -> int:
    if all(line.autocast is None for line in recipe.lines):
        return 0
    return sum(x.nbytes for x in inputs if isinstance(x, Tensor))


def _is_wanted_whole(recipe: Recipe, trains: bool, rooms: tuple[Room, ...]) -> bool:
    """Whether to compute a result in one piece: chunks would gain little, and no room is open."""
    gains_little = 3 * recipe.result_bytes >= recipe.unchunked_bytes
    return gains_little and not (trains or any(room.open for room in rooms))


def _note(rooms: tuple[Room, ...], work_bytes: int, unplanned_bytes: int) -> None:
    for room in rooms:
        room.unplanned_bytes = max(room.unplanned_bytes, unplanned_bytes)
        room.used(work_bytes)


def _with_one_loss(function: Callable[..., list[Tensor]], trains: bool) -> Callable[..., Any]:
    """`function`, with a scalar as its first result and no gradients for the others.

    Such a step finds its gradients in one pass over the chunks.
    """

    def logits_work(seed: Tensor | None, *inputs: Any) -> list[Tensor]:
        first, *others = function(*inputs)
        if seed is not None:
            first = (first * seed).sum()
        return [first, *[other.detach() for other in others]] if trains else [first, *others]

    return logits_work


def _input(node: Any, given: Mapping[Term, Tensor], wanted: Collection[Node]) -> Any:
    if not isinstance(node, Term | Leaf):
        return node
    if isinstance(node, Term):
        return given[node].detach().requires_grad_(node in wanted)
    if node.is_weight:  # planning tells weights from activations by their type
        return nn.Parameter(node.value, node in wanted)
    return node.value.detach().requires_grad_() if node in wanted else node.value


def _gradients(
    loss: Tensor, recipe: Recipe, inputs: list[Any], wanted: Sequence[Node]
) -> Gradients:
    tensors = [inputs[recipe.inputs.index(node)] for node in wanted]
    return list(torch.autograd.grad(loss, tensors, allow_unused=True))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Turn off the caller's modes, hooks and autocast. Each term has its own autocast state."""
    with (
        aside(),
        _subclass.no_modes(),
        _subclass.no_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast(_accelerator(), enabled=False),
    ):
        yield


def _accelerator() -> str:
    return (torch.accelerator.current_accelerator() or torch.device("cpu")).type


def _is_dry_run(terms: Sequence[Term]) -> bool:
    return any(isinstance(x, Leaf) and isinstance(x.source, _torch.FakeTensor) for x in walk(terms))


def _without_data(terms: Sequence[Term], wanted: Sequence[Node]) -> tuple[list[Tensor], Gradients]:
    """Empty results of the right shapes, for a model that is planned on fake tensors."""
    for room in terms[0].rooms:
        wide = (nbytes(x.layout) for x in walk(terms) if isinstance(x, Term))
        room.unplanned_bytes = max(room.unplanned_bytes, 3 * max(wide))
    with aside():
        values = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, _, dtype, device in (term.layout for term in terms)
        ]
    return values, [None] * len(wanted)
