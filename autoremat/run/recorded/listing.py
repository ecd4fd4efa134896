"""A program as text, for `Plan.code`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autoremat.capture.tape.entries import Token
from autoremat.run.recorded.orders import Orders, Stage


def listing(program: Orders, tokens: Sequence[Token], modules: Sequence[str]) -> str:
    """A function for each recomputation. `v3` is the storage in slot 3, constants left out."""
    stages = [stage for stage in program.stages if stage.orders]
    return "\n".join(line for i, s in enumerate(stages) for line in _lines(i, s, tokens, modules))


def _lines(
    number: int, stage: Stage, tokens: Sequence[Token], modules: Sequence[str]
) -> Iterator[str]:
    yield f"def recompute_{number}():"
    module = None
    for order in stage.orders:
        if modules[order.entry] != module:
            module = modules[order.entry]
            yield f"    # {' '.join(module.split()) or 'the top module'}"
        func, reads = tokens[order.entry]
        line = f"    {_names(order.keeps) or '_'} = {func}({_names(reads)})"
        yield f"{line}; del {_names(order.drops)}" if order.drops else line
    yield ""


def _names(slots: Sequence[int]) -> str:
    return ", ".join(f"v{slot}" for slot in slots)
