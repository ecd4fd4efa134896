"""How a step's differentiable outputs depend on each other, and which inputs each one trains."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, starmap
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autoremat.capture.graphs.ties import links
from autoremat.compat._torch import sequence_number, share_storage

Edge = tuple[Any, int]
"""An autograd node, and which of its gradients is meant."""


class Seeds(NamedTuple):
    """Where gradients enter a backward pass, by output position."""

    roots: frozenset[int]
    """The outputs whose gradients are given before it starts."""
    stops: frozenset[int] = frozenset()
    """Outputs upstream of the roots, at which it hands the gradient to autograd and waits for it
    to come back, so that hooks can see and change it."""


@dataclass(frozen=True)
class Outputs:
    """The differentiable outputs, by position. Inputs are named by index."""

    order: tuple[int, ...]
    """Their positions in the order they were made, so each comes after those upstream of it."""
    repeats: Mapping[int, int]
    """Positions that return the same tensor as an earlier one. They appear nowhere else."""
    scalars: frozenset[int]
    sources: Mapping[int, tuple[int, ...]]
    """The outputs that each one is computed from, with no other output in between."""
    trains: Mapping[int, frozenset[int]]
    """The inputs that each one is computed from, with no other output in between."""
    uses: Mapping[int, int]
    """How many gradients each one gets from inside the step, at most."""
    overlap: bool
    """Whether an in-place edit of one output could change another."""

    @classmethod
    def of(cls, outputs: Sequence[Any], inputs: Sequence[Any]) -> Outputs:
        """Find these facts by walking the autograd graph from the outputs to the inputs."""
        tensors = {i: x for i, x in enumerate(outputs) if _requires_grad(x)}
        positions = {edge(x): i for i, x in reversed(tensors.items())}
        distinct = {i: tensors[i] for i in sorted(positions.values())}
        order = sorted(distinct, key=lambda i: sequence_number(distinct[i].grad_fn))
        walk = _Walk(positions, inputs)
        behind = {i: walk.behind(distinct[i].grad_fn) for i in order}
        return cls(
            order=tuple(order),
            repeats={i: positions[edge(x)] for i, x in tensors.items() if i not in distinct},
            scalars=frozenset(i for i, x in distinct.items() if x.dim() == 0),
            sources={i: sources for i, (sources, _) in behind.items()},
            trains={i: trains for i, (_, trains) in behind.items()},
            uses=walk.uses,
            overlap=any(starmap(_overlap, combinations(distinct.values(), 2))),
        )

    @cached_property
    def upstream(self) -> dict[int, frozenset[int]]:
        """For each output, all those that it is computed from."""
        found: dict[int, frozenset[int]] = {}
        for position in self.order:
            sources = self.sources[position]
            found[position] = frozenset(sources).union(*(found[source] for source in sources))
        return found

    def above(self, positions: Iterable[int]) -> frozenset[int]:
        """The outputs that any of these is computed from."""
        return frozenset().union(*(self.upstream[position] for position in positions))

    @cached_property
    def trainers(self) -> dict[int, frozenset[int]]:
        """The inverse of `trains`."""
        found: dict[int, set[int]] = defaultdict(set)
        for position, inputs in self.trains.items():
            for index in inputs:
                found[index].add(position)
        return {index: frozenset(found[index]) for index in sorted(found)}

    def likely(self, expected: Collection[int] = ()) -> Seeds:
        """The outputs that will get gradients: those `expected`, or else a guess.

        Logits beside their loss are a by-product, and so is a key-value cache. Logits beside an
        auxiliary loss are not, since only they train the head.
        """
        named = {self.repeats.get(position, position) for position in expected}
        if roots := frozenset(named.intersection(self.order)):
            return Seeds(roots)
        losses = self.scalars - self.above(self.scalars)
        covered = self.trained_by(losses)
        ends = set(self.order) - self.above(self.order)
        trained = {position: self.trained_by([position]) for position in ends}
        return Seeds(
            losses.union(
                position
                for position, own in trained.items()
                if not own <= covered and not any(own < other for other in trained.values())
            )
        )

    def every(self) -> Seeds:
        return Seeds(frozenset((*self.order, *self.repeats)))

    def serves(self, planned: Seeds, needed: Seeds) -> bool:
        """Whether a backward pass `planned` for more roots can be given zeros for the others.

        Those must lie upstream of a `needed` root, or a weight would get zeros in place of None.
        """
        if planned == needed:
            return True
        missing = planned.roots - needed.roots
        enough = planned.stops == needed.stops and needed.roots <= planned.roots
        return enough and missing <= self.above(needed.roots)

    def trained_by(self, positions: Collection[int]) -> frozenset[int]:
        """All the inputs that these outputs are computed from."""
        reached = self.above(positions).union(positions)
        return frozenset().union(*(self.trains[position] for position in reached))


def edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _overlap(one: Tensor, other: Tensor) -> bool:
    """The results of one `chunk` do not count, since autograd itself bars edits of those."""
    if one.grad_fn is other.grad_fn or not share_storage(one, other):
        return False
    return not (_ends_before(one, other) or _ends_before(other, one))


def _ends_before(one: Tensor, other: Tensor) -> bool:
    reach = sum((size - 1) * stride for size, stride in zip(one.shape, one.stride(), strict=True))
    return statically_known_true(one.storage_offset() + reach < other.storage_offset())


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Walk:
    """Walks the autograd graph upstream from an output, as far as the next outputs and inputs."""

    def __init__(self, positions: Mapping[Edge, int], inputs: Sequence[Any]) -> None:
        self.positions = positions
        wanted = {i: x for i, x in enumerate(inputs) if _requires_grad(x)}
        self.leaves = {id(x): i for i, x in wanted.items() if x.is_leaf}
        self.others = {x.grad_fn: i for i, x in wanted.items() if not x.is_leaf}
        self.uses: Counter[int] = Counter()
        self.counted: set[Any] = set()

    def behind(self, start: Any) -> tuple[tuple[int, ...], frozenset[int]]:
        """The nearest outputs and inputs upstream of a node."""
        sources, trains, seen, pending = set(), set(), {None, start}, [start]
        while pending:
            node = pending.pop()
            for link in links(node):
                child = link[0]
                if link in self.positions:
                    sources.add(self.positions[link])
                    self.uses[self.positions[link]] += node not in self.counted
                elif (index := self._input(child)) is not None:
                    trains.add(index)
                elif child not in seen:
                    seen.add(child)
                    pending.append(child)
            self.counted.add(node)
        return tuple(sorted(sources)), frozenset(trains)

    def _input(self, node: Any) -> int | None:
        return self.leaves.get(id(getattr(node, "variable", None)), self.others.get(node))
