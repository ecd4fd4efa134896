"""Cuts Dynamo's graph in front of its output heads, so that their logits can be deferred."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autoremat.compat import _torch
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.heads import PRODUCTS, is_worth_deferring, may_be_head
from autoremat.support.walk import reached

OUT_OF_PLACE = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}

_NOTICEABLE = 4  # logits matter if so many of them are as large as the largest other activation


class Blocks(NamedTuple):
    """The model's own `no_grad` and `autocast` blocks around a node."""

    grad: bool
    autocasts: tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class HeadSplit:
    """Dynamo's graph, cut in two at its output heads. The nodes are those of the original graph."""

    body: fx.GraphModule
    """The graph before the heads. It returns `kept`."""
    kept: tuple[fx.Node, ...]
    """The results that are still computed, and then the operands of `tail`."""
    tail: dict[fx.Node, Blocks]
    """What leads from those operands to the logits, and to the losses computed from them."""
    heads: tuple[fx.Node, ...]
    losses: tuple[fx.Node, ...]
    results: tuple[Any, ...]
    placeholders: dict[fx.Node, int]
    """The inputs that `tail` reads."""

    @property
    def expected(self) -> list[int]:
        """The results of `body` to expect gradients for, if the model has no loss of its own."""
        trained = (x for x in self.kept if _is_differentiable(x))
        roots = [x for x in trained if x not in self.results or example(x).dim() == 0]
        roots += [x for head in self.heads for x in _ancestors([head], self.tail)]
        return [] if self.losses else [i for i, x in enumerate(self.kept) if x in roots]


def split(module: fx.GraphModule, inputs: Any) -> HeadSplit | None:
    """The graph cut at its heads. None if it returns no logits, or needs their values itself."""
    graph = module.graph
    placeholders = {x: index for index, x in enumerate(graph.find_nodes(op="placeholder"))}
    weights = {x for x, index in placeholders.items() if isinstance(inputs[index], nn.Parameter)}
    results: tuple[Any, ...] = tuple(graph.output_node().args[0])  # type: ignore[arg-type]
    products = [node for node in graph.nodes if _is_wide_product(node, weights)]
    heads = [x for x in products if _returns_wide(x, results, weights)]
    largest = max(map(_numel, heads), default=0)  # an adapter widens its rank too, far less
    heads = [x for x in heads if _NOTICEABLE * _numel(x) >= largest]
    if not heads or not all(isinstance(x, fx.Node) for x in results):
        return None
    behind = reached(heads, lambda node: (x for x in node.users if x.op != "output"))
    widest = max(_numel(head.args[0]) for head in heads)
    logits = {x for x in results if x in behind and _numel(x) > widest}
    losses = [x for x in results if x in behind - logits and _is_differentiable(x)]
    needed = _ancestors([*logits, *losses], behind) & behind
    operands = {x for node in needed for x in node.all_input_nodes} - needed
    views = {view for x in operands for view in _views_above(x)}
    chosen = needed | views
    operands = {x for node in chosen for x in node.all_input_nodes} - chosen
    made = [x for x in graph.nodes if x in operands and x not in placeholders]
    others = (x for x in graph.nodes if x not in behind and not _views_input(x))
    if (
        _NOTICEABLE * max(map(_numel, logits)) < max(map(_numel, others), default=0)
        or any(_numel(x) > widest or x.op == "get_attr" for x in made)
        or any(_is_edited(x) and not _edit_can_copy(x) for x in behind)
        or any(_is_edited(x) for x in operands if x in placeholders or x in results)
    ):
        return None
    kept = tuple(dict.fromkeys([*(x for x in results if x not in logits), *made]))
    return HeadSplit(
        _body(module, kept, chosen, [x for x in made if _is_edited(x)]),
        kept,
        {node: modes for node, modes in _with_modes(graph) if node in chosen},
        tuple(heads),
        tuple(dict.fromkeys(losses)),
        results,
        {x: placeholders[x] for x in operands if x in placeholders},
    )


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def function_of(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return torch.matmul if node.target is operator.matmul else node.target


def _is_wide_product(node: fx.Node, weights: set[fx.Node]) -> bool:
    if node.op not in ("call_function", "call_method") or function_of(node) not in PRODUCTS:
        return False
    if len(node.args) < 2 or _viewed(node.args[1]) not in weights:
        return False
    hidden, weight, product = map(example, (*node.args[:2], node))
    if hidden.dim() < 2 or weight.dim() != 2:
        return False
    width, classes = (_subclass.traced_size(x.shape[-1]) for x in (hidden, product))
    return may_be_head(width, classes) and is_worth_deferring(_numel(node) // classes, classes)


def _returns_wide(product: fx.Node, results: tuple[Any, ...], weights: set[fx.Node]) -> bool:
    """Whether a result comes from the product through wide tensors alone."""
    hidden_numel = _numel(product.args[0])

    def wide_users(node: fx.Node) -> Iterator[fx.Node]:
        return (x for x in node.users if _numel(x) > hidden_numel and not _has_weight(x, weights))

    wide = reached([product], wide_users)
    return any(x in wide for x in results)


def _has_weight(node: fx.Node, weights: set[fx.Node]) -> bool:
    """Whether a node is a further layer, which makes the product before it a hidden one."""
    matrices = (x for x in node.all_input_nodes if _numel(x) and example(x).dim() > 1)
    return any(
        _viewed(x) in weights or (_views_input(x) and _is_differentiable(x)) for x in matrices
    )


def _ancestors(nodes: list[fx.Node], through: Any) -> set[fx.Node]:
    """The nodes and their inputs, and in turn the inputs of those that are in `through`."""
    return reached(nodes, lambda x: x.all_input_nodes if x in through or x in nodes else ())


def _views_above(node: Any) -> Iterator[fx.Node]:
    """A node if it is a view, and each view between it and its base."""
    while _is_view(node):
        yield node
        node = node.args[0]


def _viewed(node: Any) -> Any:
    return _viewed(node.args[0]) if _is_view(node) else node


def _views_input(node: fx.Node) -> bool:
    return _viewed(node).op == "placeholder"


def _is_view(node: Any) -> bool:
    result, source = example(node), example(node.args[0]) if node.args else None
    if not (isinstance(result, Tensor) and isinstance(source, Tensor)):
        return False
    return _torch.share_storage(result, source) and not _is_edited(node)


def _is_edited(node: fx.Node) -> bool:
    """Whether the graph writes to its result in place, at any time."""
    return isinstance(value := example(node), Tensor) and _torch.version(value) > 0


def _edit_can_copy(node: fx.Node) -> bool:
    """Whether an edit such as `loss += penalty` can make a new tensor, as nothing reads the old."""
    edits = [x for x in node.users if x.target in OUT_OF_PLACE and x.args[0] is node]
    if edits:
        return len(node.users) == 1 and _torch.view_base(example(node)) is example(node)
    alike = (x for x in node.users if example(x) is example(node))
    return node.target in OUT_OF_PLACE and not any(map(_is_edited, alike))


def _is_differentiable(node: fx.Node) -> bool:
    return isinstance(value := example(node), Tensor) and value.requires_grad


def _numel(node: Any) -> int:
    count = 1 if isinstance(value := example(node), Tensor) else 0
    for size in value.shape if count else ():
        count *= _subclass.traced_size(size) or 0
    return count


def _with_modes(graph: fx.Graph) -> Iterator[tuple[fx.Node, Blocks]]:
    grad, autocasts = torch.is_grad_enabled(), dict[Any, tuple[Any, ...]]()
    for node in graph.nodes:
        if node.target is _subclass.set_grad_enabled:
            grad = node.args[0]
        elif node.target is _subclass.enter_autocast:
            autocasts[node] = node.args
        elif node.target is _subclass.exit_autocast:
            autocasts.pop(node.args[0], None)
        yield node, Blocks(grad, tuple(autocasts.values()))


def _body(
    module: fx.GraphModule, kept: tuple[fx.Node, ...], tail: set[fx.Node], edited: list[fx.Node]
) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    twins = dict(zip(module.graph.nodes, graph.nodes, strict=True))
    returned = {node: twins[node] for node in kept}
    for node in edited:  # the tail needs it as it was at the time
        with graph.inserting_before(twins[min(user for user in node.users if user in tail)]):
            returned[node] = graph.call_method("clone", (twins[node],))
    graph.output_node().args = (tuple(returned.values()),)
    for node in sorted(tail, reverse=True):
        if not twins[node].users:
            graph.erase_node(twins[node])
    return fx.GraphModule(module, graph)
