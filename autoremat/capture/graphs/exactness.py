"""The few calls whose traced gradient rounds otherwise than eager's.

Eager's formulas for these look at the data, for zeros or to select by a mask. Under a trace
autograd takes other formulas, which do not.
"""

from __future__ import annotations

from torch import fx

from autoremat.capture.graphs.row_choices import example_of, name_of
from autoremat.errors import Untraceable

# Each with the position and the name of the argument whose gradient differs.
_OTHER_FORMULAS = {"prod": (0, "input"), "cumprod": (0, "input"), "masked_fill": (2, "value")}


def require_eagers_gradients(module: fx.GraphModule) -> None:
    """Raises `Untraceable` if the graph has such a call, so that `exact=True` records the step."""
    for node in module.graph.nodes:
        if argument := _OTHER_FORMULAS.get(name := name_of(node).removesuffix("_")):
            position, keyword = argument
            operand = node.args[position] if position < len(node.args) else node.kwargs.get(keyword)
            if (example := example_of(operand)) is not None and example.requires_grad:
                raise Untraceable(f"the traced gradient of `{name}` would not be exact")
