"""Takes views of one output that are returned beside it out of a graph, to be made after it.

CLIP returns its logits and their transpose, and many encoders return their hidden states and the
first token's. Eager autograd then makes such a view of the real output, so an in-place edit of
either has its usual effect on both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from autoremat.compat._torch import share_storage, version
from autoremat.ir.operators import traits_behind


def take_out_views(module: fx.GraphModule) -> fx.GraphModule | None:
    """Has `module` return each view's base in its place. The result turns those into the views.

    A view that the graph itself computes with stays, since its hooks would miss that gradient.
    """
    (output,) = module.graph.find_nodes(op="output")
    returned: Sequence[Any] = output.args[0]
    bases = {node: _returned_base(node, output) for node in output.all_input_nodes}
    if all(node is base for node, base in bases.items()):
        return None
    after = fx.Graph()
    given = [after.placeholder(f"output_{position}") for position in range(len(returned))]
    copies = {bases[x]: given[at] for at, x in enumerate(returned) if isinstance(x, fx.Node)}
    moved: list[fx.Node] = []

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = after.node_copy(node, copy)
            copies[node].meta = {}
            moved.append(node)
        return copies[node]

    after.output(fx.node.map_arg(returned, copy))
    output.args = (fx.node.map_arg(returned, bases.__getitem__),)
    for node in reversed(moved):
        module.graph.erase_node(node)
    module.recompile()
    return fx.GraphModule({}, after)


def _returned_base(node: fx.Node, output: fx.Node) -> fx.Node:
    """The earliest output from which `node` comes by unused views alone, or else `node` itself."""
    base = node
    while _is_unused_view(node, output):
        (node,) = node.all_input_nodes
        base = node if output in node.users else base
    return base


def _is_unused_view(node: fx.Node, output: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method") or len(node.all_input_nodes) != 1:
        return False
    view, base = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return (
        isinstance(view, Tensor)
        and isinstance(base, Tensor)
        and view.grad_fn is not None
        and share_storage(view, base)
        and version(view) == 0
        and not any(traits.may_draw for traits in traits_behind(node.target))
        and all(user is output or _is_unused_view(user, output) for user in node.users)
    )
