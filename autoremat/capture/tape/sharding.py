"""Follows FSDP2 through a forward pass, and accounts for the memory that it takes.

A unit's weights are whole only during its own forward and backward, and a recomputation must not
gather them: ranks have different plans, so they would hang. Therefore whatever leaves a unit is
kept, and a unit's operators run again only within its own backward. FSDP's own work stays off the
tape, and is counted by an upper bound.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autoremat.capture.tape.entries import Mark, Span
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.compat import _fsdp, _torch
from autoremat.compat.intercept import intercepted
from autoremat.ir.calls import Layout, Value

_GATHERED_COPIES = 3  # the unit's weights, the next unit's buffer, and the backend's copy of that
_REDUCED_COPIES = 2  # the buffer of a reduce-scatter, and the backend's copy

NO_TRIAL = (
    "Example inputs cannot be planned through FSDP or DDP, whose collectives need every rank in a "
    "real step. Leave them out, and the first training step plans."
)


@dataclass(frozen=True)
class Unit:
    """One call of one sharded group of parameters."""

    group: int
    span: Span | None
    """None for the optimized module's own group, which surrounds the pass."""
    gathered_bytes: int
    reduced_bytes: int
    gradient_bytes: int
    """What is left after the unit's backward."""
    resident: bool
    first_node: int = field(compare=False)
    leaves: frozenset[int] = field(compare=False)
    """The identities of the gathered parameters."""

    @classmethod
    def of(cls, group: Any, span: Span | None, first_node: int) -> Unit:
        facts = _fsdp.fsdp_facts(group)
        return cls(
            id(group), span, facts.gathered_bytes, facts.reduced_bytes, facts.gradient_bytes,
            facts.resident or span is None, first_node, frozenset(map(id, facts.parameters)),
        )  # fmt: skip


def is_sharded(model: object) -> bool:
    """Whether `fully_shard` has been applied to a module or to any part of it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, nn.Module) or not torch.distributed.is_initialized():
        return False
    return any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


@contextlib.contextmanager
def followed(
    model: object, tape: Tape, units: list[Unit], mark: Callable[[], Mark]
) -> Iterator[None]:
    """Surrounds a forward pass, and adds to `units`. DDP's preparations stay off the tape too."""
    begun: dict[Any, tuple[Mark, int]] = {}

    def aside(original: Any, *args: Any, **kwargs: Any) -> Any:
        if tape.trial:
            raise ValueError(NO_TRIAL)
        with tape.paused():
            return original(*args, **kwargs)

    def enter(original: Any, group: Any, *args: Any) -> Any:
        begun.setdefault(group, (mark(), _torch.next_sequence_number()))
        return aside(original, group, *args)

    def leave(original: Any, group: Any, *args: Any) -> Any:
        if group in begun:
            start, first_node = begun.pop(group)
            tape.pin_since(start.entry)
            units.append(Unit.of(group, Span.between(start, mark()), first_node))
        return aside(original, group, *args)

    with contextlib.ExitStack() as stack:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            if tape.trial and is_sharded(model):
                raise ValueError(NO_TRIAL)
            units += [Unit.of(group, None, -1) for group in _fsdp.fsdp_groups(model)]
            for owner, name, handler in _fsdp.distributed_steps(enter, leave, aside):
                stack.enter_context(intercepted(owner, name, handler))
        yield


def reserved_bytes(units: Sequence[Unit]) -> int:
    """What FSDP may hold at any moment of the step."""
    resident = {unit.group: unit.gathered_bytes for unit in units if unit.resident}
    outermost = _outermost(units)
    inner = [unit for unit in units if unit is not outermost]
    gathered_bytes = max((unit.gathered_bytes for unit in inner), default=0)
    reduced_bytes = max((unit.reduced_bytes for unit in inner), default=0)
    return sum(resident.values()) + _GATHERED_COPIES * gathered_bytes + reduced_bytes


def root_bytes(model: object) -> int:
    """The model's own gathered weights and their buffer, which exist before its forward starts."""
    groups = _fsdp.fsdp_groups(model) if is_sharded(model) else ()
    return 2 * sum(_fsdp.fsdp_facts(group).gathered_bytes for group in groups)


def opening_bytes(units: Sequence[Unit]) -> tuple[int, int]:
    """The buffers for the outermost unit's weights, and the last entry that they live through."""
    if (outermost := _outermost(units)) is None:
        return 0, -1
    starts = (unit.span.entries.start for unit in units if unit.span and unit is not outermost)
    return (_GATHERED_COPIES - 1) * outermost.gathered_bytes, min(starts, default=sys.maxsize)


def add_reductions(
    units: Sequence[Unit], works: list[Work], results: list[Value], leaves: dict[Value, int]
) -> None:
    """After each unit's backward, replace its whole gradients with their shards."""
    firsts = {unit.group: unit for unit in sorted(units, key=lambda unit: -unit.first_node)}
    for unit in firsts.values():
        whole = [value for value, leaf in leaves.items() if leaf in unit.leaves]
        if not whole:
            continue
        layout = Layout((unit.gradient_bytes,), (1,), 0, torch.uint8, whole[0].layout.device)
        shards = Value(layout, unit.gradient_bytes)
        last = max(i for i, work in enumerate(works) if work.node >= unit.first_node)
        last = max([last, *(i for i, work in enumerate(works) if set(work.makes) & set(whole))])
        reduction = Work(
            "reduce-scatter", works[last].module, whole, [shards], node=works[last].node
        )
        reduction.guessed_bytes = _REDUCED_COPIES * unit.reduced_bytes
        works.insert(last + 1, reduction)
        results[:] = [*(value for value in results if value not in whole), shards]


def groups_around(units: Sequence[Unit], part: str, count: int) -> list[frozenset[int]]:
    """For each of `count` entries or handles, the groups whose weights were whole at the time."""
    groups: list[frozenset[int]] = [frozenset()] * count
    for unit in units:
        for index in getattr(unit.span, part, ()):
            groups[index] |= {unit.group}
    return groups


def _outermost(units: Sequence[Unit]) -> Unit | None:
    """The root, if it stays whole: its buffers never meet those of the other units."""
    root = min(units, key=lambda unit: unit.first_node, default=None)
    return root if root is not None and root.resident else None
