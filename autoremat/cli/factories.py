"""Models from the user's own code: `file.py:factory` and `package.module:factory`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from autoremat.api import as_args
from autoremat.cli.failure import InputError, blaming
from autoremat.support.cache import digest


def from_factory(source: str, name: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The module or function, and the positional and keyword inputs that come with it."""
    with blaming(f"Cannot import {source}"):
        module = (
            _import_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
        )
    try:
        factory: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{source} has no {name!r}.{_choices(module)}") from None
    with blaming(f"{source}:{name}() failed"):
        made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    match made if isinstance(made, tuple | list) else (made,):
        case (model, *_) if isinstance(model, type) or not callable(model):
            pass
        case (model,):
            return model, (), {}
        case (model, Mapping() as kwargs):
            return model, (), dict(kwargs)
        case (model, args):
            return model, as_args(args), {}
        case (model, tuple() | list() as args, Mapping() as kwargs):
            return model, tuple(args), dict(kwargs)
    raise InputError(
        f"{source}:{name} must give an nn.Module or a function, alone or with a tuple of example "
        f"inputs. It gives {_kind(made)}."
    )


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Like running the file, in that it can import its neighbours, but not as `__main__`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    path = path.resolve()
    _search(Path.cwd())
    _search(path.parent)
    name = f"target_{digest(path)}"  # the file's own name may be that of another module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _choices(module: ModuleType) -> str:
    own = [
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    return f" It defines {', '.join(own)}." if own else ""


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_kind, value))})"
    return "None" if value is None else type(value).__name__
