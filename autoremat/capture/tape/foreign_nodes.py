"""Estimates the memory of the autograd nodes that cannot be tried on fake tensors.

Calling them would run the user's code. A custom `Function` gets a guess, until `opaque` has
measured it. A node under someone else's saved-tensor hooks, as in `torch.utils.checkpoint`, is
replaced by an equal node that is made from its forward call.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.capture.tape.handles import Handle
from autoremat.capture.tape.packing import Packed, handles_in
from autoremat.capture.tape.roots import Node
from autoremat.capture.tape.storages import fake_like
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.compat import _torch
from autoremat.ir.calls import Call, Ref, Value, leaves, map_operands
from autoremat.ir.step import Marker

log = logging.getLogger(__name__)

# PyTorch's, DeepSpeed's and Megatron's all have this name. Others show by their hidden parameters.
_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"
_RANDOM_STATE_BYTES = torch.get_rng_state().nbytes
_GUESSED_TEMPORARIES = 2  # each as large as the node's largest gradient
_UNMEASURABLE = Call(Marker("unmeasurable"), (), {}, ())


@dataclass(eq=False)
class _Frame:
    """The nodes of one checkpoint that was left as it is. The first to run recomputes for all."""

    entries: list[Entry] = field(default_factory=list)
    copies: dict[TapeSlot, Value] = field(default_factory=dict)
    opened: bool = False


class Foreign:
    """Finds, among the nodes of one backward pass, those that cannot be called, and stands in."""

    def __init__(
        self, tape: Tape, handles: Sequence[Handle | None], entries: Mapping[int, list[Entry]]
    ) -> None:
        self._tape, self._entries = tape, entries
        self._unclaimed = {handle.index: handle for handle in handles if handle is not None}
        self._handles: dict[Node, list[Handle]] = defaultdict(list)
        self._frames: dict[Node, _Frame] = {}
        self._twins: dict[Node, Node] = {}
        self._copies: dict[Node, list[Value]] = {}
        self.state_bytes = 0
        """The random states that the checkpoints among these nodes hold."""
        self._positions = {entry: position for position, entry in enumerate(tape.entries)}

    def inspect(self, nodes: Iterable[Node]) -> None:
        """Find out who packed what each node saved."""
        frames: dict[Any, _Frame] = defaultdict(_Frame)
        reentrant = 0
        for node in nodes:
            reentrant += node.name() == _REENTRANT_CHECKPOINT
            for saved in _torch.packed_tensors(_torch.wrapped_node(node)):
                if saved.unpack_hook is None:
                    continue
                if isinstance(saved.data, Packed):
                    for handle in handles_in(saved.data):
                        self._handles[node].append(handle)
                        self._unclaimed.pop(handle.index, None)
                elif node not in self._frames:
                    self._join(node, frames[saved.unpack_hook])
        self.state_bytes = (len(frames) + reentrant) * _RANDOM_STATE_BYTES

    def formula(self, node: Node, work: Work) -> Node | None:
        """A node that is safe to call for this one's backward, if there is any."""
        if node in self._frames:
            work.reads += self._copies[node]
            return self._twins.get(node)
        if _torch.is_pure_function(node):
            return node.apply
        return node if _torch.is_builtin_node(_torch.wrapped_node(node)) else None

    def recomputation(self, node: Node, module: str) -> list[Work]:
        """The work of rerunning a node's checkpoint, unless an earlier node has caused that."""
        frame = self._frames.get(node)
        if frame is None or frame.opened or not frame.entries:
            return []
        frame.opened = True
        positions = [self._positions[entry] for entry in frame.entries]
        earlier = [h for h in self._unclaimed.values() if h.position <= min(positions)]
        start = max((handle.position for handle in earlier), default=min(positions))
        inputs = [h.index for h in earlier if h.position == start and h.tensor is None]
        for handle in earlier:
            if handle.position == start:
                del self._unclaimed[handle.index]
        work = Work("checkpoint", module, [], list(frame.copies.values()), inputs)
        work.calls = self._levels(range(start, max(positions) + 1), frame.copies)
        return [work]

    def estimate(self, node: Node, work: Work) -> list[Value]:
        """Say what a node reads. Returns the gradients that it hands to parameters by itself."""
        handles = self._handles.get(node) or self._take_unclaimed(node)
        work.handles = [handle.index for handle in handles if handle.tensor is None]
        work.trusted = _torch.is_builtin_node(_torch.wrapped_node(node))
        saved = {h.ref.value for h in handles if h.ref and h.tensor is None}
        work.copied_bytes = 0 if work.trusted else sum(value.nbytes for value in saved)
        hidden = _hidden_parameters(node, self.entries_of(node))
        gradients = [Value(slot.layout, slot.nbytes) for slot in hidden]
        work.makes += gradients
        return gradients

    def guessed_bytes(self, node: Node, largest_bytes: int) -> int:
        """The temporaries of a node that has never been watched: about those of its forward."""
        entries = self.entries_of(node)
        if node.name() == _REENTRANT_CHECKPOINT or _hidden_parameters(node, entries):
            made = (slot.nbytes for e in entries for slot in e.call.outputs if slot is not None)
            return _GUESSED_TEMPORARIES * largest_bytes + sum(made)
        positions = [self._positions[entry] for entry in entries]
        levels = self._levels(range(positions[0], positions[-1] + 1), {}) if entries else []
        return max([_GUESSED_TEMPORARIES * largest_bytes, *(level for _, level in levels)])

    def _take_unclaimed(self, node: Node) -> list[Handle]:
        """The handles of a C++ `Function`, which hides what it saved, by its sequence number."""
        number = _torch.sequence_number(node)
        indices = [i for i, handle in self._unclaimed.items() if handle.sequence_number == number]
        return [self._unclaimed.pop(index) for index in indices]

    def entries_of(self, node: Node) -> list[Entry]:
        return self._entries.get(_torch.sequence_number(_torch.wrapped_node(node)), [])

    def _join(self, node: Node, frame: _Frame) -> None:
        entries = self.entries_of(node)
        twin, saved = _twin(node, entries[0].call) if entries else (None, [])
        if twin is None:
            saved = [slot for entry in entries for slot in entry.reads + entry.makes]
        else:
            self._twins[node], entries = twin, entries[:1]
        frame.entries += entries
        self._frames[node] = frame
        slots = dict.fromkeys(slot.latest for slot in saved if not slot.external)
        self._copies[node] = [frame.copies.setdefault(s, Value(s.layout, s.nbytes)) for s in slots]

    def _levels(self, span: range, lasting: Mapping[TapeSlot, Value]) -> list[tuple[Call, int]]:
        """The calls of part of the tape, each with the new bytes alive if it runs again."""
        entries, freed_at = self._tape.entries, self._tape.freed_at
        dying: dict[int, int] = defaultdict(int)
        held = sum(slot.nbytes for slot in lasting if slot.maker < span.start)
        levels = []
        for position in span:
            held -= dying[position]
            for slot in entries[position].call.outputs:
                if isinstance(slot, TapeSlot):
                    held += slot.nbytes
                    if slot.latest not in lasting:
                        dying[freed_at.get(slot.latest, -1)] += slot.nbytes
            entry = entries[position]
            levels.append((entry.call if entry.measurable else _UNMEASURABLE, held))
        return levels


def _hidden_parameters(node: Node, entries: list[Entry]) -> list[TapeSlot]:
    """The trainable externals that a Function read, if it has no gradient for some of them."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    wanted = (_torch.expected_gradient(*edge) for edge in edges)
    shown = Counter(math.prod(x.shape) for x in wanted if not x.is_nested_tensor)
    read = dict.fromkeys(s for entry in entries for s in entry.reads if s.external and s.trains)
    return list(read) if Counter(slot.layout.numel for slot in read) - shown else []


def _twin(node: Node, call: Call) -> tuple[Node | None, list[TapeSlot]]:
    """Under a fake mode, a node like this one that holds its own tensors, and their slots."""
    slots: dict[int, Any] = {}
    saved: list[Tensor] = []

    def tensor(operand: Any) -> Any:
        if type(operand) is not Ref:
            return operand
        slot, dtype = operand.value, operand.layout.dtype
        trains = slot.trains if slot.external else dtype.is_floating_point or dtype.is_complex  # type: ignore[attr-defined]
        fake = fake_like(operand.layout).requires_grad_(trains)
        fake = fake.clone() if call.writes and trains else fake  # a leaf cannot be written
        slots[id(fake.untyped_storage())] = slot
        return fake

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    try:
        with torch.enable_grad():
            args, kwargs = map_operands(tensor, (call.args, call.kwargs))
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
                results = list(leaves(call.func(*args, **kwargs)))
    except Exception as error:
        log.debug("estimating %s, whose forward does not run on fake tensors: %s", node, error)
        return None, []
    for slot, result in zip(call.outputs, results, strict=True):
        if slot is not None:
            slots[id(result.untyped_storage())] = slot
    twin = next((x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn), None)
    found = [slots.get(id(x.untyped_storage())) for x in saved]
    if type(twin) is not type(node) or None in found:
        return None, []
    return twin, found  # type: ignore[return-value]
