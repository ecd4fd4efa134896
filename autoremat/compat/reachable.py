"""Finds the objects that a model, a function or a trainer refers to: its state and its weights."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

CONTAINERS = (list, dict, set, collections.deque)
_LEFT_ALONE = {"autoremat", "logging", "threading", "queue", "multiprocessing"}
_SHARED = (type, types.ModuleType, types.FunctionType, Tensor)


def reachable(*roots: object) -> Iterator[Any]:
    """Everything in the attributes, containers and closures of `roots`, owners before parts."""
    seen: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        thing = pending.pop()
        if id(thing) in seen or type(thing).__module__.partition(".")[0] in _LEFT_ALONE:
            continue
        seen[id(thing)] = thing
        yield thing
        if isinstance(thing, types.MethodType):
            pending.append(thing.__self__)
        elif isinstance(thing, functools.partial):
            pending += thing.func, thing.args, thing.keywords
        elif isinstance(thing, types.FunctionType):
            pending += _named_by(thing)
        elif isinstance(thing, (*CONTAINERS, tuple)):
            pending += thing.values() if isinstance(thing, dict) else thing
        if not isinstance(thing, _SHARED) and isinstance(getattr(thing, "__dict__", None), dict):
            pending.append(vars(thing))


def weights_of(model: object, examples: Any = ()) -> nn.Module:
    """The model if it is a module. For a function, a new module that holds all those it uses."""
    if isinstance(model, nn.Module):
        return model
    holder, held = nn.Module(), set[object]()
    for thing in reachable(model, examples):
        if isinstance(thing, nn.Module | nn.Parameter) and thing not in held:
            module = thing if isinstance(thing, nn.Module) else nn.ParameterList([thing])
            holder.add_module(str(len(held)), module)
            held.update(module.modules(), module.parameters())
    return holder


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """A function's closure, and the modules of the network that it names as globals."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    named = map(function.__globals__.get, function.__code__.co_names)
    yield from (thing for thing in named if isinstance(thing, nn.Module | nn.Parameter))
