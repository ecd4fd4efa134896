"""Rearranges a language model's loss in Dynamo's graph, so that it splits into tokens.

Two common spellings would let the chain from logits to loss split only into whole samples. The
shift `head(x)[:, :-1]` changes the number of rows midway, so it moves in front of the head. And
`cross_entropy(logits.transpose(1, 2), labels)` puts the classes first, so it is flattened instead.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autoremat.capture.ir import plain

_CASTS = ("contiguous", "float", "to")


def by_token(module: fx.GraphModule) -> fx.GraphModule | None:
    """The rearranged copy of Dynamo's graph, or None if it has neither spelling."""
    if not _shifts(module.graph) and not _classes_first(module.graph):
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
    for loss in _classes_first(graph):
        loss.target = _flat_cross_entropy
    return fx.GraphModule(module, graph)


def _classes_first(graph: fx.Graph) -> list[fx.Node]:
    def is_transposed(operand: object) -> bool:
        scores = operand.meta.get("example_value") if isinstance(operand, fx.Node) else None
        return scores is not None and scores.dim() == 3 and plain(scores.stride(1)) == 1

    losses = graph.find_nodes(op="call_function", target=F.cross_entropy)
    return [loss for loss in losses if len(loss.args) > 1 and is_transposed(loss.args[0])]


def _flat_cross_entropy(scores: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    rows = (target.mT if target.dim() == 3 else target).flatten(0, 1)
    loss = F.cross_entropy(scores.mT.flatten(0, 1), rows, *args, **kwargs)
    return loss.unflatten(0, (scores.shape[0], -1)) if loss.dim() else loss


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
