"""Moves a choice of rows in front of the head: `head(x)[:, :-1]` becomes `head(x[:, :-1])`.

What follows the head then has the same rows throughout, so it splits into tokens. The choice may
come after any calls that work row by row. Each distinct choice gets a head of its own, and the
original calls stay in the graph for their other readers, or to be dropped as dead.

The chosen rows then have other strides and a storage of their own, and their gradient goes around
the whole tensor. So the move is made only where every reader is known not to notice.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autoremat.compat._torch import share_storage
from autoremat.ir.calls import plain
from autoremat.ir.operators import traits_behind
from autoremat.support.walk import reached

Choice = tuple[fx.Node, ...]
"""Calls to apply one after another, each to the result of the one before."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CASTS = _names("bfloat16 clone contiguous detach double float half to truediv")
_SOFTMAXES = _names("log_softmax softmax")
_ALIAS_OR_COPY = _names("contiguous flatten reshape to")  # which, depends on the strides
_READ_ONLY_VALUES = _names(
    "amax amin argmax argmin cat chunk cross_entropy flatten gather getitem kl_div logsumexp max "
    "mean min mse_loss narrow nll_loss permute reshape select size split squeeze stack sum "
    "take_along_dim topk transpose unbind unsqueeze view"
)
_DIM_POSITIONS = {"chunk": 2, "narrow": 1, "select": 1, "split": 2, "unbind": 1}
_PIECES = _names("chunk split unbind")


def name_of(node: fx.Node) -> str:
    """The name of the tensor method or the function of PyTorch's that a node calls, if any."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    known = any(getattr(home, name, None) is node.target for home in (torch, F, operator))
    return name if known else ""


def example_of(operand: object) -> Tensor | None:
    example = operand.meta.get("example_value") if isinstance(operand, fx.Node) else None
    return example if isinstance(example, Tensor) else None


class RowChoices:
    """The choices of rows in a graph that can move."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        widths = {node: _width(node) for node in graph.nodes if _is_head(node)}
        most = max(widths.values(), default=0)
        self._widest = {node for node, width in widths.items() if width == most}
        self._heads: dict[fx.Node, set[fx.Node]] = {node: {node} for node in widths}
        """For each node that can be repeated on fewer rows, the heads that it comes from."""
        self._copies: dict[tuple[fx.Node, str], fx.Node] = {}
        self.movable: list[fx.Node] = []
        for node in graph.nodes if widths else ():
            if sources := self._sources(node):
                self._heads[node] = set().union(*map(self._heads.__getitem__, sources))
                if _choice(node) and self._is_unnoticed(node):
                    self.movable.append(node)

    def move(self) -> None:
        for node, moved in [(node, self._repeated(node, ())) for node in self.movable]:
            node.replace_all_uses_with(moved)

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        return [] if _is_head(node) else [x for x in _row_operands(node) if x in self._heads]

    def _is_unnoticed(self, node: fx.Node) -> bool:
        ancestors = reached(self._sources(node), self._sources)
        shared = any(len(_readers(each)) > 1 for each in ancestors)
        if shared and not self._heads[node] <= self._widest:
            return False  # computing a layer twice pays only for the logits
        first = min(map(self._positions.__getitem__, ancestors))
        bounds = (x for each in (node, *ancestors) for c in _choice(each) for x in _bounds(c))
        if not all(self._can_precede(bound, first) for bound in bounds):
            return False
        readers = [reader for each in (node, *ancestors) for reader in all_readers(each)]
        copies = any(name_of(reader) in _ALIAS_OR_COPY for reader in readers)
        if any(map(_edits, ancestors)) or (any(map(_edits, readers)) and (shared or copies)):
            return False
        return all(map(reads_only_values, readers))

    def _can_precede(self, size: fx.Node, position: int) -> bool:
        if self._positions[size] < position:
            return True
        is_arithmetic = getattr(size.target, "__module__", None) == operator.neg.__module__
        return is_arithmetic and all(self._can_precede(x, position) for x in size.all_input_nodes)

    def _repeated(self, node: fx.Node, choice: Choice) -> fx.Node:
        """`choice` of `node`'s result, computed beside it to share its autocast and grad mode."""
        key = node, repr([(each.target, each.args[1:], each.kwargs) for each in choice])
        if key not in self._copies:
            own, sources = _choice(node), self._sources(node)
            narrowed = {
                x: self._repeated(x, (*own, *choice))
                if x in sources
                else self._chosen(x, choice, node)
                for x in _row_operands(node)
            }
            with self._graph.inserting_before(own[0] if own else node):
                copy = self._graph.node_copy(node, lambda x: narrowed.get(x, x))
            if own:
                copy.op, copy.target = "call_function", operator.getitem
                everything: Any = ...
                copy.args, copy.kwargs = (*narrowed.values(), everything), {}
            self._copies[key] = copy
        return self._copies[key]

    def _chosen(self, operand: fx.Node, choice: Choice, reader: fx.Node) -> fx.Node:
        def early(size: fx.Node) -> fx.Node:
            is_late = self._positions[size] >= self._positions[reader]
            return self._graph.node_copy(size, early) if is_late else size

        with self._graph.inserting_before(reader):
            for call in choice:
                args, kwargs = fx.map_arg((call.args[1:], call.kwargs), early)
                operand = self._graph.create_node(call.op, call.target, (operand, *args), kwargs)
            return (
                self._graph.call_method("contiguous", (operand,)) if _is_head(reader) else operand
            )


def _is_head(node: fx.Node) -> bool:
    if name_of(node) not in ("linear", "matmul") or len(node.args) < 2 or "out" in node.kwargs:
        return False
    rows, weight, *rest = map(example_of, (*node.args, *node.kwargs.values()))
    if rows is None or weight is None or node.args[0] is node.args[1]:
        return False
    return rows.dim() > 1 and weight.dim() == 2 and all(x is None or x.dim() < 2 for x in rest)


def _width(head: fx.Node) -> float:
    width = plain(head.meta["example_value"].shape[-1])
    return width if isinstance(width, int) else torch.inf


def _row_operands(node: fx.Node) -> list[fx.Node]:
    """The operands from whose rows the result's come, if the node works row by row."""
    name, result = name_of(node), example_of(node)
    if result is None or "out" in node.kwargs:
        return []
    if choice := _choice(node):
        return choice[0].all_input_nodes[:1]
    if _is_head(node):
        return node.all_input_nodes[:1]
    if name in _SOFTMAXES:
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return node.all_input_nodes[:1] if dim in (-1, result.dim() - 1) else []
    if name not in _CASTS and not is_pointwise(name):
        return []
    matrices = {
        n: x for n in node.all_input_nodes if (x := example_of(n)) is not None and x.dim() > 1
    }
    rows = list(map(plain, result.shape[:-1]))
    alike = all(list(map(plain, x.shape[:-1])) == rows for x in matrices.values())
    return list(matrices) if alike else []


@functools.cache
def is_pointwise(name: str) -> bool:
    overloads = [] if name in ("max", "min") else traits_behind(name)
    return any(x.pointwise for x in overloads) and not any(x.may_draw for x in overloads)


def _choice(node: fx.Node) -> Choice:
    """The calls, ending in `node`, that pick some rows of a tensor and keep its columns."""
    name, result = name_of(node), example_of(node)
    if not name or result is None or result.dim() < 2 or not node.args:
        return ()
    source = node.args[0]
    if name == "getitem" and isinstance(source, fx.Node) and name_of(source) in _PIECES:
        return (source, node) if _is_along_rows(source) else ()
    if (whole := example_of(source)) is None:
        return ()
    chooses = _picks_rows(node.args[1], whole.dim()) if name == "getitem" else _is_along_rows(node)
    return (node,) if chooses else ()


def _is_along_rows(node: fx.Node) -> bool:
    position, whole = _DIM_POSITIONS.get(name_of(node)), example_of(next(iter(node.args), None))
    if position is None or whole is None:
        return False
    dim = node.args[position] if len(node.args) > position else node.kwargs.get("dim", 0)
    return isinstance(dim, int) and dim not in (-1, whole.dim() - 1)


def _picks_rows(index: object, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is ... or type(part) in (slice, int) for part in parts):
        return False
    reaches_columns = len(parts) - parts.count(...) == rank or ... in parts[:-1]
    return not reaches_columns or parts[-1] == slice(None)


def _bounds(call: fx.Node) -> list[fx.Node]:
    return call.all_input_nodes[1:]


def _readers(node: fx.Node) -> list[fx.Node]:
    """A node's users, with each piece of a `chunk` on its own, less those that ask for its size."""
    users = (x for user in node.users for x in (user.users if name_of(user) in _PIECES else [user]))
    return [user for user in users if name_of(user) != "size"]


def all_readers(node: fx.Node) -> Iterator[fx.Node]:
    """A node's readers, with those of its views and of what would be a view at other strides."""
    for reader in _readers(node):
        yield reader
        if (result := example_of(reader)) is not None and (
            share_storage(result, node.meta["example_value"]) or name_of(reader) in _ALIAS_OR_COPY
        ):
            yield from all_readers(reader)


def reads_only_values(node: fx.Node) -> bool:
    name = name_of(node)
    return name in _READ_ONLY_VALUES | _CASTS | _SOFTMAXES or is_pointwise(name)


def _edits(node: fx.Node) -> bool:
    """Whether a call that `reads_only_values` writes in place, whatever its spelling."""
    name, result = name_of(node), example_of(node)
    if "out" in node.kwargs:
        return True
    if result is None or name in _CASTS or not is_pointwise(name):
        return False
    operands = [x for x in map(example_of, node.all_input_nodes) if x is not None]
    return any(share_storage(x, result) for x in operands)
