"""Writes an export for Python: a package with the regions as source, one file for each plan."""

from __future__ import annotations

import keyword
import math
import operator
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autoremat.budget import format_bytes
from autoremat.compat._torch import OpOverload
from autoremat.errors import Untraceable
from autoremat.exporting.listing import Listing, body_name
from autoremat.exporting.manifest import Contents, Json
from autoremat.ir import primitives

_FILES = Path(__file__).parent / "python_files"
_LINE_LENGTH = 100

_SYNTAX: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.floordiv: "{} // {}",
    operator.getitem: "{}[{}]",
    operator.mul: "{} * {}",
    operator.setitem: "{}[{}] = {}",
}
_INLINED = {
    "as_strided",
    "storage_offset",
    "t",
    "view",
    operator.add,
    operator.floordiv,
    operator.mul,
}
_PREFIXES = {
    "builtins": "",
    "_operator": "operator.",
    "math": "math.",
    primitives.__name__: "primitives.",
}

_HEADING = '''\
"""The step in {modes} mode for batches of {batches}, with a predicted peak of {peak}.

Tensors pass from `forward` to each `backward_*` in turn through the dict `kept`, and what is not
kept is recomputed. These functions run without autograd; runtime.py joins them to it.
"""

{imports}import torch

from . import primitives

aten = torch.ops.aten
'''


def write(contents: Contents, folder: Path) -> None:
    foreign = sorted(
        {func.name().partition(".")[0] for func in contents.operators() if func.namespace != "aten"}
    )
    contents.write_shared(folder, contents.manifest | {"operators": foreign})
    for file in (*_FILES.glob("*.py"), Path(primitives.__file__)):
        shutil.copyfile(file, folder / file.name)
    for plan, functions in zip(contents.manifest["plans"], contents.functions, strict=True):
        (folder / f"{plan['name']}.py").write_text(_source(plan, functions), encoding="utf-8")


def _source(plan: Json, functions: dict[fx.GraphModule, str]) -> str:
    targets = (node.target for module in functions for node in module.graph.nodes)
    used = {_prefix(x) for x in targets if callable(x) and x not in _SYNTAX}
    imports = "".join(f"import {name}\n" for name in ("math", "operator") if f"{name}." in used)
    heading = _HEADING.format(
        modes=" and ".join(plan["modes"]),
        batches=", ".join(f"{a} to {b}" if a < b else str(a) for a, b in plan["batches"]),
        peak=format_bytes(plan["peak_bytes"]),
        imports=imports and imports + "\n",
    )
    definitions = ("".join(_definition(name, module)) for module, name in functions.items())
    return "\n\n".join([heading, *definitions])


def _definition(name: str, module: fx.GraphModule) -> Iterator[str]:
    listing = Listing.of(module, set(filter(_is_inlined, module.graph.nodes)))
    yield _wrapped(f"def {name}(", listing.parameters, "):", indent="")
    place = None
    for number, statement in enumerate(listing.statements):
        if statement.place and statement.place != place:
            place = statement.place
            yield "\n" * bool(number) + f"    # {_as_comment(place)}\n"
        opening, operands, closing = _expression(statement.node)
        assignment = f"{statement.result} = " if statement.result else ""
        yield _wrapped(assignment + opening, operands, closing)
        if statement.frees:
            yield f"    del {', '.join(statement.frees)}\n"
    if listing.results or not listing.statements:
        yield _wrapped("return [", list(map(_literal, listing.results)), "]")


def _is_inlined(node: fx.Node) -> bool:
    """A view or a size that is used once is written where it is used."""
    return len(node.users) == 1 and node.target in _INLINED and node.op != "placeholder"


def _as_comment(text: str) -> str:
    """The text with line breaks escaped, so that a module's name cannot start a line of code."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _expression(node: fx.Node) -> tuple[str, list[str], str]:
    """A call's source: its opening, the items that may go on lines of their own, its closing."""
    operands = list(map(_literal, node.args))
    if node.target in (operator.mul, operator.floordiv):
        operands = [f"({text})" if " " in text else text for text in operands]
    if node.target in _SYNTAX:
        return _SYNTAX[node.target].format(*operands), [], ""
    callee = f"{operands.pop(0)}.{node.target}" if node.op == "call_method" else _name(node.target)
    operands += [f"{name}={_literal(value)}" for name, value in node.kwargs.items()]
    return f"{callee}(", operands, ")"


def _name(func: Any) -> str:
    if not isinstance(func, OpOverload):
        return f"{_prefix(func)}{func.__name__}"
    name, overload = func.__name__.split(".")
    packet = f"aten.{name}" if func.namespace == "aten" else f"torch.ops.{func.namespace}.{name}"
    return (
        f"getattr({packet}, {overload!r})"
        if keyword.iskeyword(overload)
        else f"{packet}.{overload}"
    )


def _prefix(func: Any) -> str:
    return _PREFIXES.get(func.__module__, "")


def _literal(value: Any) -> str:
    if isinstance(value, fx.Node) and _is_inlined(value):
        opening, operands, closing = _expression(value)
        return opening + ", ".join(operands) + closing
    if isinstance(value, fx.Node):
        return body_name(value) if value.op == "get_attr" else value.name
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    named = torch.dtype | torch.layout | torch.memory_format
    if isinstance(value, bool | int | float | str | None | named):
        return repr(value)
    raise Untraceable(f"it passes a {type(value).__name__} to an operator")


def _wrapped(opening: str, items: Sequence[str], closing: str, indent: str = "    ") -> str:
    """On one line if it fits, and otherwise with the items on lines of their own."""
    joined, inner = ", ".join(items), indent + "    "
    if len(line := f"{indent}{opening}{joined}{closing}") <= _LINE_LENGTH or not items:
        return line + "\n"
    rows = [joined] if len(inner + joined) < _LINE_LENGTH else items
    return (
        f"{indent}{opening}\n"
        + "".join(f"{inner}{row},\n" for row in rows)
        + f"{indent}{closing}\n"
    )
