"""Gives each direction of a contrastive loss a score matrix of its own, in Dynamo's graph.

`cross_entropy(s, y) + cross_entropy(s.T, y)` reads `s = a @ b.T` by rows and by columns, so no
chunk of `s` serves both. With `b @ a.T` in place of `s.T`, each term is an ordinary head that
splits into rows. That costs one more product.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autoremat.capture.graphs.row_choices import (
    all_readers,
    example_of,
    is_pointwise,
    name_of,
    reads_only_values,
)
from autoremat.compat._torch import version
from autoremat.ir.calls import plain

_FEWEST_SCORES = 1 << 18  # a smaller matrix is never chunked
_NORMALIZERS = {"cross_entropy", "log_softmax", "logsumexp", "softmax"}
_ARITHMETIC = {"float", "truediv"}  # elementwise, though no ATen operator has their names


def transposed_scores(graph: fx.Graph) -> list[fx.Node]:
    """The transposes of a large product that only a softmax reads, and that can be made apart."""
    return [
        node
        for node in graph.nodes
        if _is_transpose(node)
        and node.users
        and all(name_of(user) in _NORMALIZERS for user in node.users)
        and (sources := list(_back_to_product(node.all_input_nodes[0])))
        and _is_large_product(sources[-1])
        and all(map(_is_private, sources))
    ]


def compute_apart(transpose: fx.Node) -> None:
    """Each new call stands beside its original, to share its autocast and grad mode."""
    graph = transpose.graph
    product, *later = reversed(list(_back_to_product(transpose.all_input_nodes[0])))
    with graph.inserting_before(product):
        factors = tuple(graph.call_method("t", (x,)) for x in reversed(product.args))
        twins = {product: graph.call_function(torch.matmul, factors)}
    for node in later:
        with graph.inserting_before(node):
            twins[node] = graph.node_copy(node, lambda x: twins.get(x, x))
    everything: Any = ...
    transpose.op, transpose.target = "call_function", operator.getitem
    transpose.args, transpose.kwargs = (twins[transpose.all_input_nodes[0]], everything), {}


def _is_matrix(operand: object) -> bool:
    return (example := example_of(operand)) is not None and example.dim() == 2


def _is_transpose(node: fx.Node) -> bool:
    if not node.args or node.kwargs or not _is_matrix(node.args[0]):
        return False
    if node.target in (torch.ops.aten.numpy_T, torch.ops.aten.mT):
        return True
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    if name_of(node) == "transpose":
        return {dim % 2 for dim in node.args[1:] if isinstance(dim, int)} == {0, 1}
    return name_of(node) == "t"


def _back_to_product(node: fx.Node) -> Iterator[fx.Node]:
    """`node` and what it comes from, for as long as that is only scaled or shifted by numbers."""
    yield node
    name = name_of(node)
    if (name in _ARITHMETIC or is_pointwise(name)) and "out" not in node.kwargs:
        examples = {x: example_of(x) for x in node.all_input_nodes}
        shapes = {x: list(map(plain, e.shape)) for x, e in examples.items() if e is not None}
        wide = [x for x, shape in shapes.items() if shape not in ([], [1], [1, 1])]
        if len(wide) == 1 and _is_matrix(wide[0]):
            yield from _back_to_product(wide[0])


def _is_large_product(node: fx.Node) -> bool:
    if name_of(node) not in ("matmul", "mm") or node.kwargs or not all(map(_is_matrix, node.args)):
        return False
    scores = plain(node.meta["example_value"].numel())
    return not isinstance(scores, int) or scores >= _FEWEST_SCORES


def _is_private(node: fx.Node) -> bool:
    """Whether nothing edits this tensor, or could see that part of its gradient goes around it."""
    readers = (reader for reader in all_readers(node) if not _is_transpose(reader))
    return not version(node.meta["example_value"]) and all(map(reads_only_values, readers))
