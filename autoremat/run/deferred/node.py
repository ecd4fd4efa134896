"""The autograd node of a deferred result.

Its gradient normally goes straight to the real tensors that it comes from, in chunks, past the
deferred tensors on the way. The node also has edges to those, because the caller may yet put a hook
on one or ask for its gradient. That gradient is then computed whole and sent along its edge, so the
engine shows what it would in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.compat import _autograd, _torch
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.steps import Gradients, Node, differentiable_gradients, evaluate
from autoremat.run.deferred.terms import Leaf, Term, nbytes, walk

_FREED = (
    "Trying to backward through the graph a second time, after its saved tensors have been freed. "
    "Specify retain_graph=True if you need to backward through the graph a second time."
)


def sources(term: Term, stops: Callable[[Term], bool] = lambda _: False) -> list[Node]:
    """The leaves that a term's gradient reaches, or the terms on the way at which it `stops`."""

    def descends(each: Term) -> bool:
        return each is term or (each.differentiable and not stops(each))

    found = (node for node in walk([term], descends) if node.differentiable and node is not term)
    return [node for node in found if isinstance(node, Leaf) or stops(node)]


def attached(
    term: Term,
    make: Callable[[], Tensor],
    gradients: Gradients | None = None,
    computed: Tensor | None = None,
) -> Tensor:
    """The result of `make()`, with an autograd node that runs the backward pass of `term`.

    Args:
        gradients: For a scalar, its gradients for its `sources`, if they are known already.
        computed: The same value with a history of its own. The gradient goes there, unless
            the caller observes a term on the way.
    """
    if not term.differentiable:
        return make()
    leaves: list[Any] = sources(term)
    earlier = (x for x in walk([term], lambda each: each.differentiable)[:-1] if type(x) is Term)
    held = {x: x.unedited_tensor() for x in earlier if x.differentiable}
    edges = {leaf: leaf.source for leaf in leaves} | {
        x: t for x, t in held.items() if t is not None
    }
    _autograd.allow_missing_gradients()
    state = _State(term, list(edges), gradients, computed is not None)
    with torch.enable_grad():
        return _DeferredWork.apply(state, make, len(leaves), *edges.values(), computed)


def make_room_for_gradients(term: Term) -> None:
    """Reserve memory for the head's weight gradients, until the model's backward pass ends."""
    for leaf in sources(term):
        if isinstance(leaf, Leaf) and leaf.is_weight:
            for room in term.rooms:
                room.keep(("gradient", leaf.layout), nbytes(leaf.layout))


class _State:
    def __init__(
        self, term: Term, edges: list[Node], gradients: Gradients | None, is_computed: bool
    ) -> None:
        self.term, self.edges, self.gradients = term, edges, gradients
        self.is_computed = is_computed

    def backward(self, seed: Tensor) -> Gradients:
        """A gradient for each edge, and then one for the computed value."""
        term = self.term
        wanted = sources(term, lambda each: each in self.edges and _is_observed(each))
        observed = [node for node in wanted if isinstance(node, Term)]
        if self.is_computed and not observed:
            return [*[None] * len(self.edges), seed]
        found = dict(zip(wanted, self._gradients(seed, wanted, observed), strict=True))
        return [*map(found.get, self.edges), None]

    def _gradients(self, seed: Tensor, wanted: Sequence[Node], observed: list[Term]) -> Gradients:
        if torch.is_grad_enabled() or _torch.is_batched(seed):
            held = {term: _connected(term) for term in observed}
            return differentiable_gradients(self.term, wanted, seed, held)
        known, self.gradients = self.gradients, None
        if known is not None and not observed:
            return [gradient if gradient is None else gradient.mul_(seed) for gradient in known]
        del known
        for room in self.term.rooms:
            room.hold([seed])
        make_room_for_gradients(self.term)
        return evaluate([self.term], wanted, seed, {term: _whole(term) for term in observed})[1]


def _is_observed(term: Term) -> bool:
    """Whether the caller wants a term's gradient.

    `backward(inputs=...)` bypasses `__torch_function__`, and shows only in `retains_grad`.
    """
    return term.observed or ((tensor := term.unedited_tensor()) is not None and tensor.retains_grad)


def _whole(term: Term) -> Tensor:
    """An observed term's value. Its tensor was filled when the caller began to observe it."""
    if (tensor := term.unedited_tensor()) is None or not term.filled:
        return evaluate([term])[0][0]
    with _subclass.no_subclass_functions(), _torch.no_dispatch_modes():
        return tensor.view_as(tensor)


def _connected(term: Term) -> Tensor:
    if term.filled and term.unedited_tensor() is not None:
        return _whole(term)
    return attached(term, lambda: _whole(term))


class _DeferredWork(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: _State, make: Callable[[], Tensor], leaves: int, *_edges: Tensor | None
    ) -> Tensor:
        ctx.state, ctx.edge_count = state, len(_edges)
        ctx.planned_gradients = leaves  # for the survey of a recorded step
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, seed: Tensor | None) -> tuple[Tensor | None, ...]:
        state: _State | None = ctx.state
        if state is not None and not _autograd.retains_graph():
            ctx.state = None  # or a loss kept for the log would keep the weights of its step
            for room in state.term.rooms:
                room.close()
        if seed is None:
            return (None,) * (3 + ctx.edge_count)
        if state is None:
            raise RuntimeError(_FREED)
        return None, None, None, *state.backward(seed)
