"""Random operators that can be run again for the same result, while other threads draw too.

An operator that takes a generator gets a private copy of the shared one, so a recomputation never
rewinds the shared one. Any other operator, such as attention with dropout, has to borrow it. The
state that such an operator leaves behind shows whether another thread came between.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Generator

from autoremat._torch import OpOverload, schema
from autoremat.rewrite.primitives import default_generator
from autoremat.undo import locked, undoing

_DISTURBED = (
    "Another thread drew random numbers while {func} used the same generator, so its result "
    "cannot be computed again. Give that thread a torch.Generator of its own."
)

_borrowing = threading.RLock()
_quiet: set[OpOverload] = set()
"""The operators that have been seen to leave the generator alone, as most extensions do."""


class Draw(NamedTuple):
    source: Generator
    before: Generator
    after: Generator | None
    """None if the operator takes a generator."""


def draw(
    func: OpOverload, device: torch.device, /, *args: Any, **kwargs: Any
) -> tuple[Any, Draw | None]:
    """The result of `func` on `device`, and what `redraw` needs. That is None if nothing was drawn.

    Unless another thread draws meanwhile, the result and the generator's state are eager's.
    """
    given = (x for x in (*args, *kwargs.values()) if isinstance(x, Generator))
    source = next(given, None) or default_generator(device)
    if taking_a_generator(func) is None:
        return locked(_borrowing, _draw_borrowing, source, func, args, kwargs)
    before = source.clone_state()
    if threading.active_count() == 1:
        return func(*args, **kwargs), Draw(source, before, None)
    own = before.clone_state()
    result = _call_with(own, func, args, kwargs)
    if not _advance(source, before, own):  # the other thread got the same numbers
        del result
        seed = torch.randint(1 << 62, (), generator=source, device=source.device)
        before.manual_seed(int(seed))
        result = _call_with(before.clone_state(), func, args, kwargs)
    return result, Draw(source, before, None)


def redraw(drawn: Draw | None, func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The result that `draw` gave. No shared generator is changed."""
    if drawn is None:
        return func(*args, **kwargs)
    if drawn.after is None:
        return _call_with(drawn.before.clone_state(), func, args, kwargs)
    return locked(_borrowing, _redraw_borrowing, drawn, func, args, kwargs)


@functools.cache
def taking_a_generator(func: OpOverload) -> OpOverload | None:
    """The overload of an ATen operator with the same arguments and a `generator`, if it has one."""
    packet = func.overloadpacket
    if func.namespace != "aten" or packet is torch.ops.aten.rrelu_with_noise_:  # cannot be retried
        return None
    overloads = (getattr(packet, name) for name in packet.overloads())
    wanted = _signature(func) | {("generator", "Optional[Generator]")}
    return next((other for other in overloads if _signature(other) == wanted), None)


def _signature(func: OpOverload) -> set[tuple[str, str]]:
    return {(argument.name, str(argument.type)) for argument in schema(func).arguments}


def _call_with(generator: Generator, func: OpOverload, args: Any, kwargs: Any) -> Any:
    taking = taking_a_generator(func)
    assert taking is not None
    names = (argument.name for argument in schema(func).arguments)
    named = dict(zip(names, args, strict=False)) | kwargs | {"generator": generator}
    return taking(**named)


def _advance(source: Generator, before: Generator, after: Generator) -> bool:
    """Move `source` on, if it is still where it was. Nothing between the two releases the GIL."""
    expected, wanted = _state(before), after.get_state()
    now = source.get_state()
    if ctypes.string_at(now.data_ptr(), now.nbytes) != expected:
        return False
    source.set_state(wanted)
    return True


def _state(generator: Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _draw_borrowing(
    source: Generator, func: OpOverload, args: Any, kwargs: Any
) -> tuple[Any, Draw | None]:
    before = source.clone_state()
    result = func(*args, **kwargs)
    after = source.clone_state()
    if _state(after) != _state(before):
        return result, Draw(source, before, after)
    _quiet.add(func)
    return result, None


def _redraw_borrowing(drawn: Draw, func: OpOverload, args: Any, kwargs: Any) -> Any:
    source, before, after = drawn
    assert after is not None
    with undoing(), undoing(_assign, source, source.clone_state()):
        _assign(source, before)
        result = func(*args, **kwargs)
        reached = _state(source)
    if reached == _state(before):
        _quiet.add(func)
    if reached != _state(after) and func not in _quiet:
        raise RuntimeError(_DISTURBED.format(func=func))
    return result


def _assign(generator: Generator, state: Generator) -> None:
    generator.set_state(state.get_state())
