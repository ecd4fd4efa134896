"""Diverts one thread's calls of a library's function, where the library offers no hook."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_installed: dict[tuple[object, str], tuple[Any, dict[int, Callable[..., Any]]]] = {}


@contextlib.contextmanager
def intercepted(owner: object, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """In this thread, calls of `owner.name` become `handler(original, *args, **kwargs)`.

    The original is put back when the last thread leaves. A thread must not enter twice.
    """
    with _lock:
        if (owner, name) not in _installed:
            _installed[owner, name] = inspect.getattr_static(owner, name), {}
            setattr(owner, name, _dispatcher(*_installed[owner, name]))
        original, handlers = _installed[owner, name]
        handlers[threading.get_ident()] = handler
    try:
        yield
    finally:
        with _lock:
            del handlers[threading.get_ident()]
            if not handlers:
                setattr(owner, name, original)
                del _installed[owner, name]


def _dispatcher(original: Any, handlers: dict[int, Callable[..., Any]]) -> Any:
    if isinstance(original, classmethod | types.ClassMethodDescriptorType):

        def unbound(kind: type, *args: Any, **kwargs: Any) -> Any:
            return original.__get__(None, kind)(*args, **kwargs)

        return classmethod(_dispatcher(unbound, handlers))

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        handler = handlers.get(threading.get_ident())
        return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

    return dispatch
