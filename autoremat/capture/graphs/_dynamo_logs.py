"""Spares Dynamo the work that it does for its logs alone.

It would format a stack for each node, find a source line for each guard, tokenize whole files for
the names of functions, and time its guards. Here a node gets the user's line in `meta["source"]`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards, output_graph, symbolic_convert

from autoremat.compat.intercept import intercepted

_TORCH = f"{torch.__path__[0]}{os.sep}"
_NEVER_NAMED = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(__file__).parents[2], Path(_TORCH, "_dynamo"), Path(_TORCH, "nn/modules"))
)


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    with (
        intercepted(output_graph.SubgraphTracer, "create_node", _create_node),
        intercepted(guards, "get_verbose_code_part", lambda _, code, *_rest: code),
        intercepted(symbolic_convert, "get_funcname", lambda *_: None),
        intercepted(guards, "profile_guard_manager", lambda *_: 0.0),
    ):
        yield


def _create_node(create: Any, tracer: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node: fx.Node = create(tracer, *args, **kwargs)
    node.meta.setdefault("stack_trace", "")
    node.meta["source"] = _line(tracer.output_graph.current_tx)
    return node


def _line(translator: Any) -> str:
    """The innermost frame outside PyTorch, or else inside it, and never one of this package."""
    in_torch = ""
    while translator:
        if not (file := translator.f_code.co_filename).startswith(_NEVER_NAMED):
            if not file.startswith(_TORCH):
                return f"{file}:{translator.lineno}"
            in_torch = in_torch or f"{file}:{translator.lineno}"
        translator = getattr(translator, "parent", None)
    return in_torch
