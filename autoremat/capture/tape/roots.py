"""Guesses which tensors the caller will send gradients into: the roots of the backward pass."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autoremat.compat._torch import sequence_number

Node = Any


class Reach(enum.IntEnum):
    """Which tensors are expected to get gradients from the caller."""

    LOSSES = 0
    """If a scalar is returned, the scalars and the outputs with weights that no scalar trains."""
    RETURNED = 1
    EVERYTHING = 2
    """Also what the step left in attributes, lists and caches."""


@dataclass
class Expectation:
    """What earlier backward passes have shown about the caller."""

    reach: Reach = Reach.LOSSES
    positions: frozenset[int] = frozenset()
    """The differentiable outputs that got a gradient against expectation."""
    lean: bool = False
    """Whether a step has fitted only without the room that is left for guesses."""

    def widen(self) -> None:
        self.reach = Reach.EVERYTHING


def find_roots(
    returned: list[Tensor], left: list[Tensor], reach: Reach, nodes: range
) -> list[Tensor]:
    """The likely roots, among the `returned` tensors and those `left` in attributes and caches.

    `nodes` are the sequence numbers of the forward pass's own autograd nodes.
    """
    returned, left = ([x for x in some if x.grad_fn is not None] for some in (returned, left))
    if reach is not Reach.EVERYTHING and returned:
        left = list(filter(is_scalar, left))
    if reach is Reach.LOSSES and 0 < sum(map(is_scalar, returned)) < len(returned):
        returned = _losses(returned, nodes)
    return list({id(tensor): tensor for tensor in returned + left}.values())


def is_scalar(tensor: Tensor) -> bool:
    return tensor.numel() == 1


def dependencies(starts: Iterable[Node], descends: Callable[[Node], bool]) -> dict[Node, int]:
    """The nodes behind `starts`, each with the number of edges that lead to it."""
    waiting = dict.fromkeys(starts, 0)
    pending = list(waiting)
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions if descends(node) else ():
            if child is not None:
                if child not in waiting:
                    pending.append(child)
                waiting[child] = waiting.get(child, 0) + 1
    return waiting


def _losses(returned: list[Tensor], nodes: range) -> list[Tensor]:
    """The scalars, and any other output that trains weights which no scalar reaches.

    Logits beside their own loss get no gradient. Beside an auxiliary loss, they train the head.
    """

    def is_ours(node: Node) -> bool:
        return sequence_number(node) in nodes

    covered = dependencies((x.grad_fn for x in returned if is_scalar(x)), is_ours)

    def trains_more(tensor: Tensor) -> bool:
        behind = dependencies([tensor.grad_fn], lambda node: node not in covered and is_ours(node))
        return any(node not in covered and not is_ours(node) for node in behind)

    return [x for x in returned if is_scalar(x) or trains_more(x)]
