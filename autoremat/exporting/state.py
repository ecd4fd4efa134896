"""Refuses a model whose Python carries state from call to call, since an export has no such Python.

Assignments that no later call depends on are let through: a stashed activation, or a lazy cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from autoremat.errors import Untraceable
from autoremat.exporting import _tracing


def require_stateless(
    module: fx.GraphModule, inputs: Sequence[Any], data: Iterable[Tensor]
) -> None:
    """Raises `Untraceable`. Call it from a Dynamo backend, with the call's tensors as `data`."""
    placeholders = module.graph.find_nodes(op="placeholder")
    read = {
        id(x): node for x, node in zip(inputs, placeholders, strict=True) if isinstance(x, Tensor)
    }
    from_data = {read[id(x)] for x in data if id(x) in read}
    for node in module.graph.nodes:
        if not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)

    for name, old, new in _tracing.assignments():
        if id(old) in read:
            carries_state = not _same_tensor(read[id(old)], new)  # as after `self.calls += 1`
        elif isinstance(old, int | float):
            carries_state = old != new
        else:
            carries_state = (
                isinstance(new, fx.Node) and new in from_data and _tracing.was_read(name)
            )
        if carries_state:
            raise Untraceable(
                f"it assigns to `{name}`, which only its Python can do. Keep such state in a "
                "buffer, and update that in place"
            )


def _same_tensor(old: fx.Node, new: Any) -> bool:
    return isinstance(new, fx.Node) and new.meta["example_value"] is old.meta["example_value"]
