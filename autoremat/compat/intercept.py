"""Diverts one thread's calls of a library's function, where the library offers no hook."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from autoremat.support.undo import locked, undoing

Handler = Callable[..., Any]

_lock = threading.RLock()
_installed: dict[tuple[object, str], tuple[Any, dict[int, Handler]]] = {}


@contextlib.contextmanager
def intercepted(owner: object, name: str, handler: Handler) -> Iterator[None]:
    """In this thread, calls of `owner.name` become `handler(original, *args, **kwargs)`.

    An inner block replaces an outer one's handler. The original is put back when the last thread
    leaves.
    """
    _, handlers = _installed.get((owner, name), (None, {}))
    with undoing(locked, _lock, _set, owner, name, handlers.get(threading.get_ident())):
        locked(_lock, _set, owner, name, handler)
        yield


def _set(owner: object, name: str, handler: Handler | None) -> None:
    """Set or remove this thread's handler. A second call completes one that was interrupted."""
    if (owner, name) not in _installed:
        _installed[owner, name] = inspect.getattr_static(owner, name), {}
    original, handlers = _installed[owner, name]
    if handler is None:
        handlers.pop(threading.get_ident(), None)
    else:
        handlers[threading.get_ident()] = handler
    if not handlers:
        setattr(owner, name, original)
        del _installed[owner, name]
    elif inspect.getattr_static(owner, name) is original:
        setattr(owner, name, _dispatcher(original, handlers))


def _dispatcher(original: Any, handlers: dict[int, Handler]) -> Any:
    if isinstance(original, classmethod | types.ClassMethodDescriptorType):

        def unbound(kind: type, *args: Any, **kwargs: Any) -> Any:
            return original.__get__(None, kind)(*args, **kwargs)

        return classmethod(_dispatcher(unbound, handlers))

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        handler = handlers.get(threading.get_ident())
        return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

    return dispatch
