"""A region's graph as a list of statements, which each format writes in its own way."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from autoremat.errors import module_phrase


@dataclass(frozen=True)
class Statement:
    node: fx.Node
    frees: list[str]
    """The variables that no later statement uses."""

    @property
    def result(self) -> str | None:
        return self.node.name if self.node.users else None

    @property
    def place(self) -> str | None:
        meta = self.node.meta
        return module_phrase(meta["module"], meta["source"]) if "module" in meta else None


@dataclass(frozen=True)
class Listing:
    parameters: list[str]
    statements: list[Statement]
    results: Any

    @classmethod
    def of(cls, module: fx.GraphModule, inlined: Collection[fx.Node] = ()) -> Listing:
        """The `inlined` nodes get no statement, and count as part of the one that uses them."""
        graph = module.graph
        calls = [x for x in graph.nodes if x.op.startswith("call") and x not in inlined]

        def reads(node: fx.Node) -> Iterator[fx.Node]:
            for operand in node.all_input_nodes:
                yield from reads(operand) if operand in inlined else (operand,)

        last_users = {x: node for node in (*calls, graph.output_node()) for x in reads(node)}

        def frees(node: fx.Node) -> list[str]:
            made = (x for x in dict.fromkeys(reads(node)) if x.op.startswith("call"))
            return [x.name for x in made if last_users[x] is node]

        return cls(
            [node.name for node in graph.nodes if node.op == "placeholder"],
            [Statement(node, frees(node)) for node in calls],
            graph.output_node().args[0] or (),
        )


def body_name(node: fx.Node) -> str:
    """The name of the loop body to which a `get_attr` node refers."""
    return type(getattr(node.graph.owning_module, str(node.target))).__name__
