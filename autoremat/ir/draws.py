"""Random operators that can be run again for the same result, while other threads draw too.

An operator that takes a generator gets a private copy of the shared one, so a recomputation never
rewinds the shared one. Any other operator, such as attention with dropout, has to borrow it. The
state that such an operator leaves behind shows whether another thread came between.

While a CUDA graph is captured, a generator cannot be copied and all operators borrow it. Its state
then counts from the start of that graph, and means nothing in another.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from autoremat.compat._torch import OpOverload, schema
from autoremat.compat.accelerator import is_capturing
from autoremat.ir.operators import by_name
from autoremat.ir.primitives import default_generator
from autoremat.support.undo import locked, undoing

_DISTURBED = (
    "Another thread drew random numbers while {func} used the same generator, so its result "
    "cannot be computed again. Give that thread a torch.Generator of its own."
)
_CAPTURED_APART = (
    "{func} drew random numbers in a CUDA graph, and cannot be recomputed outside that graph. "
    "Capture the forward and backward passes in one graph, or name its module in `keep=`."
)

COMPARED_BYTES = 2 * torch.get_rng_state().nbytes
"""What `draw` holds on a CPU for a moment, to compare two states of its generator."""

_borrowing = threading.RLock()
_quiet: set[OpOverload] = set()
"""The operators that have been seen to leave the generator alone, as most extensions do."""


class Draw(NamedTuple):
    source: Generator
    before: Generator | Tensor
    after: Generator | Tensor | None
    """None if the operator takes a generator."""


def draw(
    func: OpOverload, device: torch.device, /, *args: Any, **kwargs: Any
) -> tuple[Any, Draw | None]:
    """The result of `func` on `device`, and what `redraw` needs. That is None if nothing was drawn.

    Unless another thread draws meanwhile, the result and the generator's state are eager's.
    """
    given = (x for x in (*args, *kwargs.values()) if isinstance(x, Generator))
    source = next(given, None) or default_generator(device)
    if taking_a_generator(func) is None or is_capturing(source.device):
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
        assert isinstance(drawn.before, Generator)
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
    return taking(**by_name(func, args, kwargs) | {"generator": generator})


def _advance(source: Generator, before: Generator, after: Generator) -> bool:
    """Move `source` on, if it is still where it was. Nothing between the two releases the GIL."""
    expected, wanted = _state(before), after.get_state()
    now = source.get_state()
    if ctypes.string_at(now.data_ptr(), now.nbytes) != expected:
        return False
    source.set_state(wanted)
    return True


def _snapshot(generator: Generator) -> Generator | Tensor:
    """A copy where that can be made, since a CPU's state as a tensor would count in the budget."""
    return generator.get_state() if is_capturing(generator.device) else generator.clone_state()


def _as_tensor(state: Generator | Tensor) -> Tensor:
    return state if isinstance(state, Tensor) else state.get_state()


def _state(generator: Generator | Tensor) -> bytes:
    state = _as_tensor(generator)
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _draw_borrowing(
    source: Generator, func: OpOverload, args: Any, kwargs: Any
) -> tuple[Any, Draw | None]:
    before = _snapshot(source)
    result = func(*args, **kwargs)
    after = _snapshot(source)
    if _state(after) != _state(before):
        return result, Draw(source, before, after)
    _quiet.add(func)
    return result, None


def _redraw_borrowing(drawn: Draw, func: OpOverload, args: Any, kwargs: Any) -> Any:
    source, before, after = drawn
    assert after is not None
    if isinstance(after, Tensor) and not _is_in_the_graph_of(source, after):
        raise RuntimeError(_CAPTURED_APART.format(func=func))
    with undoing(), undoing(_assign, source, _snapshot(source)):
        _assign(source, before)
        result = func(*args, **kwargs)
        reached = _state(source)
    if reached == _state(before):
        _quiet.add(func)
    if reached != _state(after) and func not in _quiet:
        raise RuntimeError(_DISTURBED.format(func=func))
    return result


def _is_in_the_graph_of(source: Generator, state: Tensor) -> bool:
    """A CUDA state is a seed and an offset. The offset starts at zero in each graph."""
    now, then = (struct.unpack("QQ", _state(each))[1] for each in (source, state))
    return is_capturing(source.device) and now >= then


def _assign(generator: Generator, state: Generator | Tensor) -> None:
    generator.set_state(_as_tensor(state))
