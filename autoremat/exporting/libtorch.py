"""Writes an export for C++: the regions as JSON, and a CMake project with the runtime."""

from __future__ import annotations

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autoremat.compat._torch import OpOverload, has_python_kernel
from autoremat.errors import Untraceable
from autoremat.exporting.listing import Listing, Statement, body_name
from autoremat.exporting.manifest import Contents, Json, write_tensors
from autoremat.ir.primitives import for_chunks

_FILES = Path(__file__).parent / "libtorch_files"

INCLUDE_DIR = _FILES / "include"
"""The folder that holds `autoremat/autoremat.h`."""

CMAKE_FILE = _FILES / "autoremat.cmake"
"""Include this for the CMake target `autoremat`."""

_VIEW_METHODS = ("as_strided", "t", "view")


def write(contents: Contents, folder: Path) -> None:
    for func in contents.operators():
        if func.namespace != "aten" and has_python_kernel(func, contents.device):
            raise Untraceable(f"it calls {func.name()}, which is implemented in Python")
    plans = [
        plan | {"functions": [_function(module, name) for module, name in functions.items()]}
        for plan, functions in zip(contents.manifest["plans"], contents.functions, strict=True)
    ]
    shared = {k: v for k, v in contents.manifest.items() if k not in ("positional", "fixed")}
    for plan in plans:
        del plan["result"]  # C++ gets the tensors alone
    contents.write_shared(folder, shared | {"plans": plans})
    write_tensors(folder / "example.safetensors", contents.examples)
    for file in filter(Path.is_file, _FILES.rglob("*")):
        copy = folder / file.relative_to(_FILES)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    if contents.device.type == "cuda":
        cmake = folder / CMAKE_FILE.name
        cmake.write_text(cmake.read_text().replace('CUDA kernels" OFF', 'CUDA kernels" ON'))


def _function(module: fx.GraphModule, name: str) -> Json:
    listing = Listing.of(module)
    return {
        "name": name,
        "parameters": listing.parameters,
        "calls": list(map(_call, listing.statements)),
        "results": _operand(listing.results),
    }


def _call(statement: Statement) -> Json:
    target, args, kwargs = statement.node.target, statement.node.args, statement.node.kwargs
    body = None
    if target is for_chunks:
        assert isinstance(args[0], fx.Node)
        body, args = body_name(args[0]), args[1:]
    optional = {
        "result": statement.result,
        "body": body,
        "kwargs": {name: _operand(value) for name, value in kwargs.items()},
        "frees": statement.frees,
        "place": statement.place,
    }
    return {"op": _name(target), "args": _operand(args)} | {k: v for k, v in optional.items() if v}


def _name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return target.name()
    return f"aten::{target}" if target in _VIEW_METHODS else getattr(target, "__name__", target)


def _operand(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"variable": value.name}
    if isinstance(value, tuple | list):
        return list(map(_operand, value))
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.layout | torch.memory_format):
        return {"constant": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"constant": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise Untraceable(f"it passes a {type(value).__name__} to an operator")
