"""What the backward pass will compute and hold, found before it runs.

The autograd graph is walked in the engine's order, and each node is called on fake tensors. A
direct call fires no hooks. Nodes that would run the user's code are estimated instead.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autoremat import _torch
from autoremat.capture.ir import Call, Layout, Value, leaves
from autoremat.capture.recorder import Recorder
from autoremat.recorded.entries import Entry
from autoremat.recorded.faking import faking
from autoremat.recorded.foreign import Foreign
from autoremat.recorded.handles import Handle
from autoremat.recorded.roots import Node, dependencies
from autoremat.recorded.storages import fake_like
from autoremat.recorded.tape import Tape
from autoremat.recorded.work import Work

log = logging.getLogger(__name__)
aten = torch.ops.aten

Gradients = list[Tensor | None]

# Under a dispatch mode some formulas call these on a new tensor, where they would write into it.
_REALLY_IN_PLACE = {aten.scatter_add, aten.scatter, aten.index_add, aten.index_put, aten.put}
_ZEROS = {aten.zeros, aten.new_zeros, aten.zeros_like}

# PyTorch's own Functions behind modules' backward hooks, FSDP and DDP hand their gradients on.
_IDENTITIES = {
    f"{name}Backward"
    for name in ("BackwardHookFunction", "RegisterPostBackwardFunction", "_DDPSink")
}


class Survey:
    """Holds `works` in order, and the `results` that outlive them."""

    def __init__(self, tape: Tape, handles: Sequence[Handle | None], nodes: range) -> None:
        self.works: list[Work] = []
        self.results: list[Value] = []
        self.guessed: dict[str, None] = {}
        """The names of the nodes that were estimated."""
        self.leaves: dict[Value, int] = {}
        """For each result that goes to a `.grad`, the identity of its leaf."""
        self._nodes, self._number = nodes, sys.maxsize
        self._entries: dict[int, list[Entry]] = defaultdict(list)
        for entry in tape.entries:
            self._entries[entry.sequence_number].append(entry)
        self.foreign = Foreign(tape, handles, self._entries)
        self._recorder = Recorder()
        self._origin: dict[Value, Value] = {}
        """The first version of each storage that was written in place."""
        self._buffers: dict[Node, Gradients] = {}
        self._work = Work("", "", [])
        self._arrivals = itertools.count()

    def run(self, roots: Sequence[Tensor]) -> None:
        """Survey a backward pass in which each of `roots` gets a gradient."""
        starts = [(root.grad_fn, root.output_nr) for root in roots]
        waiting = dependencies([node for node, _ in starts], self._is_ours)
        with _torch.no_autocast(), _torch.no_function_modes(), torch.no_grad(), faking():
            self.foreign.inspect(filter(self._is_ours, waiting))
            for node, position in starts:
                self._seed(node, position)
            ready = [self._queued(node) for node, count in waiting.items() if count == 0]
            heapq.heapify(ready)
            while ready:
                for node in self._visit(heapq.heappop(ready)[-1]):
                    waiting[node] -= 1
                    if waiting[node] == 0:
                        heapq.heappush(ready, self._queued(node))

    def unpack(self, handle: Handle) -> Tensor:
        """Stands in for the pass's own hook."""
        if handle.tensor is None:
            self._work.handles.append(handle.index)
        layout = handle.ref.layout if handle.ref else Layout.of(handle.tensor)  # type: ignore[arg-type]
        with _torch.without_mode(self._recorder):
            return fake_like(layout)

    def _is_ours(self, node: Node) -> bool:
        return _torch.sequence_number(node) in self._nodes

    def _queued(self, node: Node) -> tuple[int, int, Node]:
        return -_torch.sequence_number(node), next(self._arrivals), node

    def _seed(self, node: Node, position: int) -> None:
        with self._working("incoming gradient", "", []) as made:
            made.append(_expected(node, position))
        self._deliver("", [(node, position)], made)

    def _visit(self, node: Node) -> list[Node]:
        """Run one node and hand its gradients on. Returns the nodes that got them."""
        gradients = self._buffers.pop(node)
        if not self._is_ours(node):
            self._leave(node, gradients)
            return []
        self._number = _torch.sequence_number(node)
        entries = self._entries.get(self._number)
        module = entries[0].call.module if entries else self._work.module
        edges = node.next_functions
        self.works += self.foreign.recomputation(node, module)
        with self._working(node.name(), module, gradients) as made:
            found = self._gradients(node, gradients)
            made += [_conformed(*pair) for pair in zip(found, edges, strict=True)]
            del found
        del gradients
        self._deliver(module, edges, made)
        return [child for child, _ in edges if child is not None]

    def _gradients(self, node: Node, gradients: Gradients) -> Gradients:
        if node.name() in _IDENTITIES:
            return gradients
        if (count := getattr(node, "planned_gradients", None)) is not None:  # a deferred head's
            count = count if any(gradient is not None for gradient in gradients) else 0
            edges = enumerate(node.next_functions)
            return [_expected(*edge) if at < count and edge[0] else None for at, edge in edges]
        work = self._work
        with _torch.without_mode(self._recorder):
            formula = self.foreign.formula(node, work)
        if formula is not None:
            try:
                return list(leaves(formula(*gradients)))
            except Exception as error:  # fake tensors cannot be sparse, or be sized by their data
                log.debug("estimating %s, which does not run on fake tensors: %s", node, error)
        self.guessed[node.name()] = None
        found = [edge[0] and _expected(*edge) for edge in node.next_functions]
        sizes = [x.untyped_storage().nbytes() for x in (*gradients, *found) if x is not None]
        self.results += self.foreign.estimate(node, work, max(sizes, default=0))
        return found

    def _deliver(self, module: str, edges: Sequence[tuple[Node, int]], made: Gradients) -> None:
        """Add gradients to what their nodes have so far, as the engine's input buffers do."""
        for index, (node, position) in enumerate(edges):
            if node is None:
                continue
            buffer = self._buffers.setdefault(node, [None] * _torch.input_count(node))
            old, new, made[index] = buffer[position], made[index], None
            if old is None or new is None:
                buffer[position] = new if old is None else old
                continue
            buffer[position] = None
            in_place = self._is_alone(old, [new, *made]) and _is_packed(old)
            with self._working("gradient sum", module, [old, new]) as total:
                total.append(old.add_(new) if in_place else old + new)
            buffer[position] = total.pop()

    def _leave(self, node: Node, gradients: Gradients) -> None:
        """A gradient goes to a leaf's `.grad`, or to a node from before this step."""
        leaf = getattr(node, "variable", None)
        for gradient in gradients:
            if gradient is None:
                continue
            if leaf is not None and not self._can_take(leaf, gradient):
                with self._working("gradient copy", self._work.module, [gradient]) as made:
                    made.append(gradient.clone(memory_format=torch.contiguous_format))
                self.results += self._values(made)
            else:
                self.results.append(self._value(gradient))
            self.leaves[self.results[-1]] = id(leaf)

    def _can_take(self, leaf: Tensor, gradient: Tensor) -> bool:
        if leaf.layout is not torch.strided or leaf.is_nested:
            return True
        pairs = zip(leaf.shape, leaf.stride(), gradient.stride(), strict=True)
        alike = all(ours == theirs or size == 1 for size, ours, theirs in pairs)
        pending = (x for buffer in self._buffers.values() for x in buffer)
        return alike and not any(x is gradient for x in pending)

    def _is_alone(self, tensor: Tensor, others: Gradients) -> bool:
        if _torch.view_base(tensor) is not tensor:
            return False
        storage = tensor.untyped_storage()
        pending = (x for buffer in (others, *self._buffers.values()) for x in buffer)
        return not any(x is not None and x.untyped_storage() is storage for x in pending)

    @contextlib.contextmanager
    def _working(self, name: str, module: str, gradients: Gradients) -> Iterator[Gradients]:
        """Record one `Work`. The caller puts the tensors that it leaves behind into the list."""
        recorder, made = self._recorder, []  # type: ignore[var-annotated]
        work = self._work = Work(name, module, self._values(gradients), node=self._number)
        first = len(recorder.calls)
        with recorder:
            yield made
        work.calls = self._levels(first)
        work.makes += [value for value in self._values(made) if value not in work.reads]
        if work.calls or work.handles or work.makes or not work.trusted:
            self.works.append(work)

    def _levels(self, first: int) -> list[tuple[Call, int]]:
        """The calls from `first` on, each with the bytes made since that are alive during it."""
        calls, freed_at = self._recorder.calls, self._recorder.freed_at
        change: Counter[int] = Counter()
        versions = {}
        for position, call in enumerate(calls[first:], first):
            for before, after in _writes(call, calls[first:position]):
                self._origin[after] = self._origin.get(before, before)
                versions[self._origin[after]] = after
            for value in call.outputs:
                if value is not None and value not in self._origin:
                    change[position] += value.nbytes
                    versions[value] = value
        for origin, last in versions.items():
            if origin not in self._work.reads and not origin.external:
                change[freed_at.get(last, len(calls))] -= origin.nbytes
        levels, held = [], 0
        for position, call in enumerate(calls[first:], first):
            held += change[position]
            levels.append((call, held))
        return levels

    def _value(self, tensor: Tensor) -> Value:
        value = self._recorder.ref(tensor).value
        return self._origin.get(value, value)

    def _values(self, tensors: Gradients) -> list[Value]:
        values = dict.fromkeys(self._value(x) for x in tensors if x is not None)
        return [value for value in values if not value.external]


def _writes(call: Call, earlier: list[Call]) -> Sequence[tuple[Value, Value]]:
    if call.func.overloadpacket in _REALLY_IN_PLACE:
        zeros = (c.makes[0] for c in earlier if c.func.overloadpacket in _ZEROS)
        if call.args[0].value in zeros:
            return [(call.args[0].value, call.makes[0])]
    return call.writes


def _expected(node: Node, position: int) -> Tensor:
    """A dense gradient for one input of a node."""
    wanted = _torch.expected_gradient(node, position)
    shape = (1,) if wanted.is_nested_tensor else wanted.shape
    return torch.empty(shape, dtype=wanted.dtype, device=wanted.device)


def _conformed(gradient: Tensor | None, edge: tuple[Node, int]) -> Tensor | None:
    """The engine sums a gradient over broadcast dimensions, and casts it."""
    if gradient is None or edge[0] is None:
        return None
    wanted = _torch.expected_gradient(*edge)
    if gradient.layout is not torch.strided:
        return _expected(*edge)
    if not wanted.is_nested_tensor and list(gradient.shape) != list(wanted.shape):
        gradient = gradient.sum_to_size(wanted.shape)
    return gradient if gradient.dtype == wanted.dtype else gradient.to(wanted.dtype)


def _is_packed(tensor: Tensor) -> bool:
    return Layout.of(tensor).span_bytes == math.prod(tensor.shape) * tensor.element_size()
