"""Gives a region's variables names that say what they hold."""

from __future__ import annotations

import builtins
import keyword
import operator
import re
from collections.abc import Sequence

from torch import fx

_RESERVED = {*keyword.kwlist, *vars(builtins), "aten", "math", "operator", "primitives", "torch"}


def name_variables(module: fx.GraphModule, operand_names: Sequence[str]) -> None:
    """`operand_names` are those of the parameters after `kept`, and may be any text."""
    graph = module.graph
    taken = {*_RESERVED, *(node.name for node in graph.nodes)}
    taken |= {type(body).__name__ for body in module.children()}

    def rename(node: fx.Node, text: str) -> None:
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"in_{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        node.name = name

    parameters = [node for node in graph.nodes if node.op == "placeholder"]
    for node, text in zip(parameters[1:], operand_names, strict=False):
        rename(node, text)
    for node in [node for node in graph.nodes if node.op.startswith("call")]:
        if node.target == "pop":
            rename(node, str(node.args[1]))
        elif node.target is operator.getitem and not node.users:
            graph.erase_node(node)
        elif node.target is operator.getitem:
            rename(node, "{}_out_{}".format(*node.args))
