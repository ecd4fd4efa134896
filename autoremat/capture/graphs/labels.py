"""The user's names for the nodes of Dynamo's graph."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import fx, nn

_PATH_ROOT = re.compile(r"L\['(self|function)'\]|L\['args'\]\[\d+\]|G\['__import_\w+'\]")
_PATH_CELL = re.compile(r"\.__closure__\[\d+\]\.cell_contents")
_PATH_PART = re.compile(r"\['([^']+)'\]|\[(\d+)\]|\.([^.\[,)]+)|, '([^']+)'\)")
_PLUMBING = {"_modules", "__dict__"}
_NAME_PLUMBING = {"", "l", "self", "modules", "parameters", "buffers"}


def name_modules(graph: fx.Graph, model: nn.Module) -> None:
    """Have the nodes call the model's submodules by their own names.

    Dynamo names a module after the path by which it was reached, perhaps through other libraries'
    wrappers around `forward`. Its key in a node's stack is its `id`, and a count of its calls.
    """
    paths = {str(id(x)): f"L['self']['{name}']" for name, x in model.named_modules()}
    for node in graph.nodes:
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                key: (paths.get(key.partition("@")[0], path), kind)
                for key, (path, kind) in stack.items()
            }


def module_path(node: fx.Node) -> str:
    """`blocks.3.mlp` from the likes of `L['self']._modules['blocks'][3].mlp`."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    outermost, *inner = (path for path, _ in stack.values())
    # A library's global module, such as Hugging Face's rotary embedding, is part of its caller.
    own = (path for path in reversed(inner) if ("G['" in path) == ("G['" in outermost))
    path = next(own, outermost)
    path = _PATH_CELL.sub("", _PATH_ROOT.sub("", path))
    parts = ("".join(groups) for groups in _PATH_PART.findall(path))
    return ".".join(part for part in parts if part not in _PLUMBING)


def input_names(placeholders: Sequence[fx.Node]) -> tuple[str, ...]:
    """`in_head_weight_7` from the likes of `l_self_modules_head_parameters_weight_`."""
    words = ([w for w in node.name.split("_") if w not in _NAME_PLUMBING] for node in placeholders)
    return tuple(f"{'_'.join(['in', *name])}_{index}" for index, name in enumerate(words))
