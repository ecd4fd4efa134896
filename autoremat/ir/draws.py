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
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Generator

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
    "{func} draws random numbers, and cannot be recomputed across the border of a CUDA graph. "
    "Capture the forward and backward passes in one graph, or name its module in `keep=`."
)

COMPARED_BYTES = 2 * torch.get_rng_state().nbytes
"""What `draw` holds on a CPU for a moment, to compare two states of its generator."""

_borrowing = threading.RLock()
_quiet: set[OpOverload] = set()
"""The operators that have been seen to leave the generator alone, as most extensions do."""
_default_generator = functools.cache(default_generator)

State = bytes | tuple[int, int]
"""A generator's state. It is no tensor, since on a CPU that would count in the budget.

On CUDA it is the seed and the offset, which are quicker to read, unless a graph is being captured.
"""


class Draw(NamedTuple):
    """Where one random operator's numbers came from."""

    source: Generator
    before: Generator | State
    """A private copy of `source` if the operator takes a generator, and otherwise its state."""
    after: State | None = None
    """The state in which an operator that borrowed `source` left it."""


class RandomOperator:
    """An operator on one device. Generated code calls it, so what can be is looked up once."""

    def __init__(self, func: OpOverload, device: torch.device) -> None:
        self.__name__ = func.overloadpacket.__name__.strip("_")
        self._func, self._device, self._on_cuda = func, device, device.type == "cuda"
        self._borrows = taking_a_generator(func) is None
        self._may_get_generator = any("Generator" in kind for _, kind in _signature(func))

    def __call__(
        self, made: dict[int, Draw | None], number: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Draws and notes that in `made[number]`, or repeats the draw that is noted there."""
        if number in made:
            return redraw(made[number], self._func, *args, **kwargs)
        result, made[number] = self.draw(args, kwargs)
        return result

    def draw(self, args: Any, kwargs: Any) -> tuple[Any, Draw | None]:
        func, source, on_cuda = self._func, _default_generator(self._device), self._on_cuda
        for operand in (*args, *kwargs.values()) if self._may_get_generator else ():
            if isinstance(operand, Generator):
                source, on_cuda = operand, operand.device.type == "cuda"
        capturing = on_cuda and torch.cuda.is_current_stream_capturing()
        if not (capturing or self._borrows):
            return _draw_privately(source, func, args, kwargs)
        read = _seed_and_offset if on_cuda and not capturing else _bytes
        return locked(_borrowing, _draw_borrowing, source, read, func, args, kwargs)


random_operator = functools.cache(RandomOperator)


def draw(
    func: OpOverload, device: torch.device, /, *args: Any, **kwargs: Any
) -> tuple[Any, Draw | None]:
    """The result of `func` on `device`, and what `redraw` needs. That is None if nothing was drawn.

    Unless another thread draws meanwhile, the result and the generator's state are eager's.
    """
    return random_operator(func, device).draw(args, kwargs)


def redraw(drawn: Draw | None, func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The result that `draw` gave. No shared generator is changed."""
    if drawn is None:
        return func(*args, **kwargs)
    if isinstance(drawn.before, Generator):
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


def _draw_privately(
    source: Generator, func: OpOverload, args: Any, kwargs: Any
) -> tuple[Any, Draw]:
    before = source.clone_state()
    if threading.active_count() == 1:
        return func(*args, **kwargs), Draw(source, before)
    own = before.clone_state()
    result = _call_with(own, func, args, kwargs)
    if not _advance(source, before, own):  # the other thread got the same numbers
        del result
        seed = torch.randint(1 << 62, (), generator=source, device=source.device)
        before.manual_seed(int(seed))
        result = _call_with(before.clone_state(), func, args, kwargs)
    return result, Draw(source, before)


def _call_with(generator: Generator, func: OpOverload, args: Any, kwargs: Any) -> Any:
    taking = taking_a_generator(func)
    assert taking is not None
    return taking(**by_name(func, args, kwargs) | {"generator": generator})


def _advance(source: Generator, before: Generator, after: Generator) -> bool:
    """Move `source` on, if it is still where it was. Nothing between the two releases the GIL."""
    expected, wanted = _bytes(before), after.get_state()
    now = source.get_state()
    if ctypes.string_at(now.data_ptr(), now.nbytes) != expected:
        return False
    source.set_state(wanted)
    return True


def _bytes(generator: Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _seed_and_offset(generator: Generator) -> State:
    return generator.initial_seed(), generator.get_offset()


def _assign(generator: Generator, state: State) -> None:
    if isinstance(state, bytes):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.manual_seed(state[0]).set_offset(state[1])


def _draw_borrowing(
    source: Generator, read: Callable[[Generator], State], func: OpOverload, args: Any, kwargs: Any
) -> tuple[Any, Draw | None]:
    before = read(source)
    result = func(*args, **kwargs)
    if (after := read(source)) != before:
        return result, Draw(source, before, after)
    _quiet.add(func)
    return result, None


def _redraw_borrowing(drawn: Draw, func: OpOverload, args: Any, kwargs: Any) -> Any:
    source, before, after = drawn
    assert after is not None
    assert not isinstance(before, Generator)
    if source.device.type == "cuda" and not _is_in_the_same_graph(source, after):
        raise RuntimeError(_CAPTURED_APART.format(func=func))
    read = _bytes if isinstance(before, bytes) else _seed_and_offset
    with undoing(), undoing(_assign, source, read(source)):
        _assign(source, before)
        result = func(*args, **kwargs)
        reached = read(source)
    if reached == before:
        _quiet.add(func)
    if reached != after and func not in _quiet:
        raise RuntimeError(_DISTURBED.format(func=func))
    return result


def _is_in_the_same_graph(source: Generator, then: State) -> bool:
    """Whether the CUDA graph that is being captured, or none, is the one of the state `then`.

    A CUDA state is a seed and an offset. The offset starts at zero in each graph.
    """
    if not isinstance(then, bytes):
        return not is_capturing(source.device)
    offset_now, offset_then = (struct.unpack("QQ", x)[1] for x in (_bytes(source), then))
    return is_capturing(source.device) and offset_now >= offset_then
