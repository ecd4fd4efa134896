"""Rearranges a language model's loss in Dynamo's graph, so that it splits into tokens.

Some common spellings would let the chain from logits to loss split only into whole samples, or not
at all:

- `head(x)[:, :-1]` changes the number of rows midway, so the slice moves in front of the head.
- `cross_entropy(logits.transpose(1, 2), labels)` puts the classes first, so it is flattened.
- `stack([p, q]).logsumexp(0)` puts the pair first, so it becomes `logaddexp(p, q)`.
- `logits[arange(n), labels]` could read any row, so it becomes a `gather`.
- `cross_entropy(scores.T, labels)` reads columns, so it gets a product of its own.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autoremat.capture.graphs.row_choices import RowChoices, example_of, name_of
from autoremat.capture.graphs.transposes import compute_apart, transposed_scores
from autoremat.compat._torch import version
from autoremat.ir.calls import plain


def by_token(module: fx.GraphModule) -> fx.GraphModule | None:
    """The rearranged copy of Dynamo's graph, or None if it has none of these spellings."""
    graph = module.graph
    spellings = _mixtures, _classes_first, _picks, transposed_scores
    if not (any(found(graph) for found in spellings) or RowChoices(graph).movable):
        return None
    graph = copy.deepcopy(graph)
    for pick, labels in _picks(graph):
        pick.target, pick.args = _gathered, (pick.args[0], labels)
    for mixture, pair in _mixtures(graph):
        mixture.op, mixture.target = "call_function", torch.logaddexp
        mixture.args, mixture.kwargs = pair, {}
    for transpose in transposed_scores(graph):
        compute_apart(transpose)
    losses = _classes_first(graph)
    RowChoices(graph).move()
    for loss in losses:
        loss.target = _flat_cross_entropy
    return fx.GraphModule(module, graph)


def _classes_first(graph: fx.Graph) -> list[fx.Node]:
    def is_transposed(operand: object) -> bool:
        scores = example_of(operand)
        return scores is not None and scores.dim() == 3 and plain(scores.stride(1)) == 1

    losses = graph.find_nodes(op="call_function", target=F.cross_entropy)
    return [loss for loss in losses if len(loss.args) > 1 and is_transposed(loss.args[0])]


def _flat_cross_entropy(scores: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    rows = (target.mT if target.dim() == 3 else target).flatten(0, 1)
    loss = F.cross_entropy(scores.mT.flatten(0, 1), rows, *args, **kwargs)
    return loss.unflatten(0, (scores.shape[0], -1)) if loss.dim() else loss


def _picks(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each choice of one column from each of a matrix's first rows, with the columns."""
    found = []
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        source, index = node.args
        if not isinstance(index, tuple) or len(index) != 2:
            continue
        matrix, rows, columns = map(example_of, (source, *index))
        if matrix is None or rows is None or columns is None or matrix.dim() != 2:
            continue
        counts = index[0].target is torch.arange and len(index[0].args) == 1 and not version(rows)
        # Sizes that both vary are equal, or indexing would have failed to broadcast them.
        paired = columns.dim() == 1 and 1 not in map(plain, (*rows.shape, *columns.shape))
        plain_call = index[0].kwargs.keys() <= {"device", "dtype"}
        usable = columns.dtype == torch.int64 and columns.device == matrix.device
        if counts and plain_call and usable and paired:
            found.append((node, index[1]))
    return found


def _gathered(matrix: Tensor, columns: Tensor) -> Tensor:
    columns = torch.where(columns < 0, columns + matrix.shape[1], columns)
    return matrix.gather(1, columns[:, None])[:, 0]


def _mixtures(graph: fx.Graph) -> list[tuple[fx.Node, tuple[Any, ...]]]:
    """Each `logsumexp` over a pair that was stacked just before it, with that pair."""
    found = []
    for stack in graph.find_nodes(op="call_function", target=torch.stack):
        total, pair = stack.next, stack.args[0] if stack.args else ()
        if list(stack.users) != [total] or name_of(total) != "logsumexp":
            continue
        if _options(stack) in ([], [0]) and _options(total) == [0] and len(pair) == 2:
            examples = map(example_of, (*pair, total))
            kinds = {x.dtype if x is not None and x.is_contiguous() else None for x in examples}
            if kinds in ({torch.float32}, {torch.float64}, {torch.bfloat16}):
                found.append((total, tuple(pair)))
    return found


def _options(node: fx.Node) -> list[Any]:
    return [*node.args[1:], *node.kwargs.values()]
