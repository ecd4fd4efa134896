"""The state at the end of a forward pass: what autograd saved, and what the caller still holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from autoremat.capture.tape import packing, storages
from autoremat.capture.tape.entries import Span, TapeSlot
from autoremat.capture.tape.inputs import tensors_in
from autoremat.capture.tape.roots import Expectation, Node, dependencies, find_roots, is_scalar
from autoremat.capture.tape.sharding import Unit
from autoremat.capture.tape.tape import Tape
from autoremat.compat import _torch
from autoremat.compat.gradient_hooks import frees_gradient, has_gradient_hook
from autoremat.compat.stacks import will_be_upcast
from autoremat.ir.calls import Layout
from autoremat.run.recorded.passes import RecordedPass, slot_of


@dataclass(frozen=True)
class Ending:
    """That state, with slots named by index and no tensors.

    Two passes with the same calls and equal endings differ only in their sizes.
    """

    saved: tuple[int | None, ...]
    """The slot behind each handle, or None if the handle is dead or holds its own tensor."""
    results: frozenset[int]
    """Held by the caller, whose edits would be noticed. A replay may read these."""
    loose: frozenset[int]
    """Held by the caller, whose edits would not be noticed."""
    until_return: frozenset[int]
    """Held to the end of the forward pass, by the tape or by autocast's cache of weights."""
    casts: frozenset[int]
    withheld: frozenset[int]
    """Held by what the caller's pack hook returned, until autograd lets go of that."""
    upcast: frozenset[int]
    """Returned in half precision, to a caller that will replace them with copies in fp32."""
    trains: frozenset[int]
    """The externals that require a gradient."""
    freed: tuple[bool, ...]
    """For each weight with a hook on its `.grad`, whether that frees the gradient."""
    node_count: int
    roots: frozenset[tuple[int, int]]
    checkpoints: tuple[Span, ...]
    """Those of the model's own that the plan takes over."""
    units: tuple[Unit, ...]
    root_bytes: int = field(compare=False)
    """The size of the outputs that are expected to get gradients."""
    lean: bool = False
    """Whether the plan leaves no room for guesses. A `Review` then checks it during backward."""
    dropped: frozenset[int] = frozenset()
    """The outputs that the caller is taken to let go before the backward pass."""

    def made_lean(self, droppable: frozenset[int]) -> Ending:
        dropped = self.results & droppable
        results, until_return = self.results - dropped, self.until_return | dropped
        return replace(self, results=results, until_return=until_return, lean=True, dropped=dropped)


@dataclass(frozen=True)
class Start:
    """An output at which a backward pass may start."""

    edge: tuple[int, int]
    """Its node, counted from the pass's first, and which of the node's outputs it is."""
    template: Layout | packing.Wrapped = field(compare=False)


@dataclass(frozen=True)
class Turn:
    """The moment between the forward pass and the backward pass."""

    nodes: range
    """The sequence numbers of the pass's own autograd nodes."""
    roots: Sequence[tuple[Node, Start]]
    at_hand: frozenset[int]
    """The slots that are in memory, though the tape does not hold them."""

    @property
    def starts(self) -> list[Start]:
        return [start for _, start in self.roots]

    @cached_property
    def own_nodes(self) -> dict[int, Node]:
        """Those behind the roots, counted from the pass's first."""
        behind = dependencies((node for node, _ in self.roots), self._owns)
        return {_torch.sequence_number(x) - self.nodes.start: x for x in behind if self._owns(x)}

    @property
    def has_functions(self) -> bool:
        """Whether any of them is not one of PyTorch's own formulas."""
        return not all(_torch.is_builtin_node(x) for x in self.own_nodes.values())

    def _owns(self, node: Node) -> bool:
        return _torch.sequence_number(node) in self.nodes


class Remains:
    """The tensors and storages behind an `Ending`."""

    def __init__(self, tape: Tape, output: Any, expectation: Expectation, nodes: range) -> None:
        self.nodes = nodes
        self.storages = {
            slot.index: storage
            for slot, storage in tape.live()
            if not slot.external and _torch.tensor_count(storage) > 0
        }
        self._indices = {id(storage): index for index, storage in self.storages.items()}
        escaped = [tape.slots[index] for index in self.storages]
        self.casts = frozenset(slot.index for slot in escaped if tape.is_cached_cast(slot))
        self.returned = tensors_in(output)
        self.tensors = _tensors([slot for slot in escaped if slot.index not in self.casts])
        left = [tensors[0] for tensors in self.tensors.values()]
        self.upcast: frozenset[int] = frozenset()
        for tensor in self.returned:
            for index in self._slots_of(tensor):
                self.tensors.setdefault(index, []).append(tensor)
                self.upcast |= {index} if will_be_upcast(tensor.dtype, tensor.device) else set()

        outputs = {id(x): x for x in (*self.returned, *left) if x.grad_fn is not None}
        starts = {key: self._start(tensor) for key, tensor in outputs.items()}
        self.outputs = list(starts.values())
        self.output_nodes: set[Node] = {x.grad_fn for x in outputs.values()}
        learnt = (x for at, x in enumerate(outputs.values()) if at in expectation.positions)
        roots = find_roots(self.returned, left, expectation.reach, nodes)
        self.roots = list({id(x): x for x in (*roots, *learnt)}.values())
        edges = [(x.grad_fn, starts[id(x)]) for x in self.roots]
        self.turn = Turn(nodes, edges, frozenset(self.storages))
        self.hooked = [x for x in _leaves(tape) if has_gradient_hook(x) or frees_gradient(x)]
        """The weights that have a hook on their `.grad`."""

    @property
    def droppable(self) -> frozenset[int]:
        """The slots of the outputs that a caller need not hold in order to start backward."""
        needed = (*self.roots, *filter(is_scalar, self.returned))
        return frozenset(self.storages).difference(*map(self._slots_of, needed))

    @property
    def unexpected_bytes(self) -> int:
        """Of the outputs that could get a gradient, and are not expected to."""
        roots = set(map(id, self.roots))
        others = (x for x in self.returned if x.requires_grad and id(x) not in roots)
        return sum(x.nbytes() for x in set().union(*map(storages.behind, others)))

    def ending(self, tape: Tape, run: RecordedPass) -> Ending:
        fixed = {slot.index for slot in tape.fixed if not slot.external}
        behind = {id(storage) for hooked in run.hooked for storage in hooked.withheld()}
        withheld = {self._indices[key] for key in behind if key in self._indices}
        withheld -= {index for tensor in self.returned for index in self._slots_of(tensor)}
        escaped = self.storages.keys() - self.casts - withheld
        loose = frozenset(i for i in escaped - self.tensors.keys() if not tape.slots[i].unique)
        return Ending(
            saved=tuple(
                slot_of(h).index if h and h.tensor is None else None for h in run.handles()
            ),
            results=frozenset(escaped - loose),
            loose=loose,
            until_return=frozenset(fixed | self.casts | run.unpacked),
            casts=self.casts,
            withheld=frozenset(withheld),
            upcast=self.upcast,
            trains=frozenset(slot.index for slot in tape.slots if slot.trains),
            freed=tuple(map(frees_gradient, self.hooked)),
            node_count=len(self.nodes),
            roots=frozenset(_own_edge(start.edge, self.nodes) for start in self.turn.starts),
            checkpoints=tuple(run.checkpoints),
            units=tuple(run.units),
            root_bytes=sum(x.numel() * x.element_size() for x in self.roots),
        )

    def _slots_of(self, tensor: Tensor) -> list[int]:
        behind = map(id, storages.behind(tensor))
        return [self._indices[key] for key in behind if key in self._indices]

    def _start(self, tensor: Tensor) -> Start:
        number = _torch.sequence_number(tensor.grad_fn) - self.nodes.start
        return Start((number, tensor.output_nr), packing.template(tensor))


def _leaves(tape: Tape) -> Iterator[Tensor]:
    bases = {id(base): base for base in map(_torch.view_base, tape.externals.values())}
    return (base for base in bases.values() if base.requires_grad and base.is_leaf)


def _own_edge(edge: tuple[int, int], nodes: range) -> tuple[int, int]:
    """An input that is returned has a node from before the pass, at any distance."""
    return edge if 0 <= edge[0] < len(nodes) else (-1, 0)


def _tensors(slots: list[TapeSlot]) -> dict[int, list[Tensor]]:
    found = {slot.index: slot.tensor() for slot in slots if slot.tensor is not None}
    return {index: [tensor] for index, tensor in found.items() if tensor is not None}
