"""Tells whether a custom backward function depends on its arguments alone.

Eager runs it during the backward pass, and a trace runs it once, ahead of the forward pass. The two
agree only if it changes nothing in Python, and reads nothing there that could change in between.
Its bytecode shows which names it reads, and those of the functions that it calls.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from autoremat.errors import Untraceable

# Packages whose functions and constants are taken to be pure.
_TRUSTED = {
    "builtins",
    "einops",
    "functools",
    "itertools",
    "math",
    "operator",
    "_operator",
    "torch",
    "torchao",
}
# It reads the quantization state of a frozen weight, which is a Python object.
_TRUSTED_FUNCTIONS = {"bitsandbytes.autograd._functions.MatMul4Bit.backward"}
_IMPURE_BUILTINS = {"breakpoint", "eval", "exec", "globals", "input", "open", "print", "setattr"}

_UNCHANGING = (
    *(bool, int, float, complex, str, bytes, slice, range, types.NoneType, types.EllipsisType),
    *(enum.Enum, types.BuiltinFunctionType),
    *(torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MISSING = object()


def require_pure(function: Any, context: Mapping[str, Sequence[type]]) -> None:
    """Raises `Untraceable` if a backward function reads or writes state outside its arguments.

    `context` gives the classes found in each attribute of the function's `ctx`.
    """
    changing = {
        name
        for name, kinds in context.items()
        if not all(issubclass(kind, _UNCHANGING) for kind in kinds)
    }
    for name, place in _state(function, changing, set()):
        raise Untraceable(
            f"a custom backward uses `{name}`, and so must run when eager runs it ({place})"
        )


def require_pure_subclass(subclass: Any) -> None:
    """Likewise for the overrides of a wrapper subclass, which a trace runs only once."""
    for override in (subclass.__torch_function__, subclass.__torch_dispatch__):
        for name, place in _state(override, set(), set()):
            raise Untraceable(f"the tensor subclass `{subclass.__name__}` uses `{name}` ({place})")


def names_used(function: Any) -> set[str]:
    """The globals and attributes that a pure function names, with those of its callees."""
    functions: set[Any] = set()
    list(_state(function, set(), functions))
    return {name for each in functions for name in each.__code__.co_names}


def _state(function: Any, attributes: set[str], seen: set[Any]) -> Iterator[tuple[str, str]]:
    """The names of the Python state that a function touches, each with its file and line."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    if f"{function.__module__}.{function.__qualname__}" in _TRUSTED_FUNCTIONS:
        return
    if _package(function.__globals__.get("__name__")) in _TRUSTED:  # such as `once_differentiable`
        yield from _state(getattr(function, "__wrapped__", None), attributes, seen)
        return
    for name, value, place in _outer_reads(function, function.__code__, attributes):
        if not _is_code(value):
            yield name, place
        elif inspect.isclass(value):
            for method in vars(value).values():
                yield from _state(method, attributes, seen)
        else:
            yield from _state(value, attributes, seen)


def _outer_reads(
    function: types.FunctionType, code: types.CodeType, attributes: set[str]
) -> Iterator[tuple[str, Any, str]]:
    """What `code` takes from outside the function: a dotted name, its value, and the place."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        line = instruction.positions.lineno if instruction.positions else code.co_firstlineno
        place = f"{code.co_filename}:{line}"
        if isinstance(name, types.CodeType):
            yield from _outer_reads(function, name, attributes)
        elif kind == "LOAD_GLOBAL":
            value = function.__globals__.get(name, getattr(builtins, name, _MISSING))
            yield *_with_attributes(name, value, instructions[at + 1 :]), place
        elif kind == "LOAD_DEREF" and name in cells:
            yield *_with_attributes(name, cells[name].cell_contents, instructions[at + 1 :]), place
        elif (
            kind in ("STORE_GLOBAL", "DELETE_GLOBAL")
            or (kind == "STORE_DEREF" and name in cells)
            or (kind == "IMPORT_NAME" and _package(name) not in _TRUSTED)
        ):
            yield name, _MISSING, place
        elif kind in ("LOAD_ATTR", "LOAD_METHOD") and name in attributes:
            yield f"ctx.{name}", _MISSING, place


def _with_attributes(name: str, value: Any, following: Sequence[Any]) -> tuple[str, Any]:
    """Follow `a.b.c` through modules and classes. What a trusted module holds counts as itself."""
    for instruction in following:
        if not inspect.ismodule(value) and not inspect.isclass(value):
            break
        if instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
            return f"{name}.{instruction.argval}", _MISSING
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD") or _is_trusted(value):
            break
        name, value = f"{name}.{instruction.argval}", getattr(value, instruction.argval, _MISSING)
    return name, value


def _is_code(value: Any) -> bool:
    """Whether a value is a definition, as opposed to data."""
    if inspect.isbuiltin(value):
        return _is_trusted(value) and value.__name__ not in _IMPURE_BUILTINS
    if inspect.ismethod(value):
        return inspect.isclass(value.__self__)
    is_operator = type(value).__module__ in ("torch._ops", "torch._library.custom_ops")
    return (
        is_operator
        or inspect.isfunction(value)
        or inspect.isclass(value)
        or isinstance(value, enum.Enum)
        or (inspect.ismodule(value) and _is_trusted(value))
    )


def _is_trusted(value: Any) -> bool:
    return _package(value.__name__ if inspect.ismodule(value) else value.__module__) in _TRUSTED


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
