"""Finds a traced step's gradients with its planned regions, or with ordinary autograd."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from autoremat.capture.graphs.outputs import Seeds
from autoremat.codegen.regions import PARTS, Region
from autoremat.codegen.source import failed_at
from autoremat.compat import _torch
from autoremat.errors import module_phrase
from autoremat.run.reforward import Reforward, tied_outputs

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


class Executor(Protocol):
    """Computes the gradients of one backward pass, as autograd's nodes ask for them.

    Outputs are named by position, and inputs by index. It *stops* at an output whose gradient a
    hook may see or change: it sends autograd its own part, and goes on with the total.
    """

    kept: dict[str, Any]

    def takes(self, position: int, gradient: Tensor | None) -> bool:
        """Give it the gradient of an output. Returns False if it has to start over for that."""

    def stops_at(self, position: int) -> bool: ...

    def toward(self, position: int) -> Sequence[Tensor]:
        """What the step itself adds to the gradient of an output at which it stops."""

    def gradients(self, indices: Sequence[int]) -> Sequence[Tensor | None]: ...


class PlannedExecutor:
    """Runs the backward regions in order, and only as many as each request for gradients needs."""

    def __init__(self, state: TracedPass, seeds: Seeds, given: Mapping[int, Tensor]) -> None:
        self._state, self._saved = state, state.inputs
        self._prepared, self.kept, self._inputs = state.resume(seeds)
        self._program = program = self._prepared.runnable.program
        self._regions = deque(program.backward)
        self._due = {index for region in program.backward for index in region.delivers}
        self._found: dict[int, Tensor] = {}
        self._totals = {at: given[at] for at in seeds.stops if at in given}
        self._stops = {r.stop for r in program.backward if r.stop is not None} - set(self._totals)
        self._waiting: int | None = None
        self._passed: set[int] = set()
        """The stops that it ran past with zeros, since autograd had not reached them yet."""
        for position in self._prepared.runnable.seeds.roots:
            self._feed(position, given.get(position))

    def takes(self, position: int, gradient: Tensor | None) -> bool:
        if position != self._waiting:
            return gradient is None and position not in self._passed
        self._waiting = None
        self._feed(position, gradient)
        return True

    def stops_at(self, position: int) -> bool:
        return position in self._stops

    def toward(self, position: int) -> Sequence[Tensor]:
        while self._waiting != position:
            self._advance()
        return self.kept.pop(PARTS)

    def gradients(self, indices: Sequence[int]) -> Sequence[Tensor | None]:
        while not self._due.isdisjoint(indices):
            self._advance()
        found = [self._found.pop(index, None) for index in indices]
        if (claim := self._state.claim) is None or claim.is_alone:
            return found
        # The engine adds the gradients of several passes in place, unless they are views.
        return [x if x is None else x.detach() for x in found]

    def _advance(self) -> None:
        if (position := self._waiting) is not None:
            self.kept.pop(PARTS, None)
            if position not in self._totals:
                self._passed.add(position)
            self._feed(position, self._totals.pop(position, None))
        region, stats = self._regions.popleft(), self._state.graph.session.stats
        self._saved.require_unchanged(region.reads)
        stats.regions_recomputed += region.recomputed_ops > 0
        stats.ops_recomputed += region.recomputed_ops
        gradients = run_region(region, self.kept, self._inputs)
        self._found.update(zip(region.delivers, gradients, strict=True))
        self._due.difference_update(region.delivers)
        self._waiting = region.stop
        self._stops.discard(region.stop)

    def _feed(self, position: int, gradient: Tensor | None) -> None:
        shape, strides, _, dtype, device = layout = self._prepared.incoming[position]
        if gradient is None or not layout.agrees_with(gradient.stride()):
            laid_out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            gradient = laid_out.zero_() if gradient is None else laid_out.copy_(gradient)
        self.kept[self._program.incoming[position]] = gradient


class FinishedExecutor:
    """Hands over gradients that were found all at once: those of some inputs, then of the stops.

    It could not stop, so it counts on each stop's gradient coming back as it was sent.
    """

    def __init__(
        self, inputs: Sequence[int], stops: Sequence[int], found: Sequence[Tensor | None]
    ) -> None:
        self.kept: dict[str, Any] = {}
        self._found = dict(zip(inputs, found, strict=False))
        self._sent = dict(zip(stops, found[len(inputs) :], strict=True))

    def takes(self, position: int, gradient: Tensor | None) -> bool:
        return gradient is self._sent.pop(position, None)

    def stops_at(self, position: int) -> bool:
        return position in self._sent

    def toward(self, position: int) -> Sequence[Tensor]:
        return () if (gradient := self._sent[position]) is None else (gradient,)

    def gradients(self, indices: Sequence[int]) -> Sequence[Tensor | None]:
        return [self._found.pop(index, None) for index in indices]


class AutogradExecutor(FinishedExecutor):
    """Runs the whole step again under autograd, for batched gradients and what cannot be traced.

    `run` carries that out, and may record it to keep it inside the budget.
    """

    def __init__(
        self,
        state: TracedPass,
        seeds: Seeds,
        given: Mapping[int, Tensor],
        run: Callable[[Reforward], Sequence[Tensor | None]] = Reforward.run,
    ) -> None:
        state.shed()
        state.graph.has_rerun = True
        # A first run shows which outputs need a tie. One to any other output would call its hooks
        # with None, where eager does not call them. Batched gradients do not show their graph.
        ties = tied_outputs(state) if torch.is_grad_enabled() else {}
        hides_graph = bool(ties) and any(map(_torch.is_batched, given.values()))
        first = {at: _ones(x) for at, x in given.items()} if hides_graph else given
        found = run(again := Reforward(state, seeds, first, {}))
        if (ties := {at: ties[at] for at in ties if at in again.reached}) or hides_graph:
            del found
            found = run(again := Reforward(state, seeds, given, ties))
        super().__init__(again.wanted, again.stops, found)


def _ones(like: Tensor) -> Tensor:
    return torch.ones(like.shape, dtype=like.dtype, device=like.device)


def run_region(region: Region, kept: dict[str, Any], inputs: Sequence[Any]) -> Any:
    is_tracked = region.is_tracked or _torch.transforms_active()
    try:
        with (
            torch.no_grad(),
            _torch.no_autocast(),
            nullcontext() if is_tracked else _torch.untracked(),
        ):
            return region.module.forward(kept, *[inputs[i] for i in region.reads])
    except Exception as error:
        kept.clear()
        if "module" in (labels := failed_at(error, region.modules)):
            error.add_note(f"Raised in {module_phrase(labels['module'])}, at {labels['source']}.")
        raise
