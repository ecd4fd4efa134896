"""Moves a language model's shift, `head(x)[:, :-1]`, in front of the head.

Behind the head, the slice changes the number of rows in the middle of the chain from logits to
loss, and the chain then splits only into whole samples. In front, it splits into tokens.
"""

from __future__ import annotations

import copy
import operator

import torch
from torch import fx

_CASTS = ("contiguous", "float", "to")


def shifted_early(module: fx.GraphModule) -> fx.GraphModule | None:
    """A copy of Dynamo's graph with its shifts moved, or None if it has none."""
    if not _shifts(module.graph):
        return None
    graph = copy.deepcopy(module.graph)
    for shift, head in _shifts(graph):
        logits, index = shift.args
        with graph.inserting_before(head):
            rows = graph.call_function(operator.getitem, (head.args[0], index))
            head.update_arg(0, graph.call_method("contiguous", (rows,)))
        assert isinstance(logits, fx.Node)
        shift.replace_all_uses_with(logits)
        graph.erase_node(shift)
    return fx.GraphModule(module, graph)


def _shifts(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    slices = graph.find_nodes(op="call_function", target=operator.getitem)
    return [(node, head) for node in slices if (head := _sliced_head(node))]


def _sliced_head(node: fx.Node) -> fx.Node | None:
    """The linear layer whose result goes nowhere but into this choice of its rows."""
    source, index = node.args
    while isinstance(source, fx.Node) and len(source.users) == 1:
        if source.target is torch.nn.functional.linear and source.args:
            return source if _picks_rows(index, source.meta["example_value"].dim()) else None
        source = source.args[0] if source.target in _CASTS else None
    return None


def _picks_rows(index: object, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    slices = [part for part in parts if isinstance(part, slice)]
    if len(slices) + parts.count(...) < len(parts):
        return False
    constant = not any(isinstance(x, fx.Node) for s in slices for x in (s.start, s.stop, s.step))
    reaches_columns = len(slices) == rank or ... in parts[:-1]
    return constant and (not reaches_columns or parts[-1] == slice(None))
