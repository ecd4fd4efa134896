"""The source text of generated modules: to print it, and to find the call behind an error."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx


def source_of(module: fx.GraphModule, name: str) -> str:
    """The module's code, as a function of this name."""
    return module.code.strip().replace("forward(self, ", f"{name}(", 1) + "\n"


def failed_at(error: Exception, modules: Iterable[fx.GraphModule]) -> Mapping[str, Any]:
    """The `meta` of the node that raised, found from the innermost generated line that failed."""
    by_code = {module.forward.__code__: module for module in modules}
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    for module, number in ((by_code[f.f_code], n) for f, n in frames if f.f_code in by_code):
        name = re.split(r"\W", module.code.splitlines()[number - 1].strip())[0]
        return next((node.meta for node in module.graph.nodes if node.name == name), {})
    return {}
