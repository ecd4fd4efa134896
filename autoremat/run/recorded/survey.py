"""The survey: finds what a recorded step's backward pass will compute and hold, before it runs.

The autograd graph is walked in the engine's order, and each node is called on fake tensors. A
direct call fires no hooks. Nodes that would run the user's code are estimated, until `opaque` has
measured them.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.tape import packing, storages
from autoremat.capture.tape.entries import Entry
from autoremat.capture.tape.faking import faking
from autoremat.capture.tape.foreign_nodes import Foreign
from autoremat.capture.tape.gradients import (
    Gradients,
    call_formula,
    conformed,
    expected,
    has_stand_in,
    is_packed,
    strided_like,
    summed,
)
from autoremat.capture.tape.handles import Handle, owning_entry
from autoremat.capture.tape.meter import Meter
from autoremat.capture.tape.opaque import Kind, Usages
from autoremat.capture.tape.roots import Node, dependencies
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.compat import _torch
from autoremat.compat.gradient_hooks import frees_gradient
from autoremat.compat.intercept import intercepted
from autoremat.cost.kernel import Kernel
from autoremat.ir.calls import Layout, Value, leaves
from autoremat.run.recorded.ending import Start

log = logging.getLogger(__name__)

INCOMING = "incoming gradient"
"""The name of the work that stands for a gradient which the caller hands in."""

# PyTorch's own Functions behind modules' backward hooks, FSDP and DDP hand their gradients on.
_IDENTITIES = {
    f"{name}Backward"
    for name in ("BackwardHookFunction", "RegisterPostBackwardFunction", "_DDPSink")
}


class Survey:
    """Holds `works` in order, and the `results` that outlive them."""

    def __init__(
        self,
        tape: Tape,
        handles: Sequence[Handle | None],
        nodes: range,
        usages: Usages,
        setting: Hashable,
        lean: bool,
    ) -> None:
        """A `Usage` holds for one `setting`. A `lean` survey guesses that a node needs nothing."""
        self.works: list[Work] = []
        self.results: list[Value] = []
        self.guessed: dict[str, None] = {}
        """The names of the nodes that were estimated."""
        self.leaves: dict[Value, int] = {}
        """For each result that goes to a `.grad`, the identity of its leaf."""
        self._handles = handles
        self._tape, self.nodes, self._number = tape, nodes, sys.maxsize
        self._usages, self._setting, self._lean = usages, setting, lean
        self._entries: dict[int, list[Entry]] = defaultdict(list)
        for entry in tape.entries:
            self._entries[entry.sequence_number].append(entry)
        self.foreign = Foreign(tape, handles, self._entries)
        self._meter = Meter(fake=True)
        self._buffers: dict[Node, Gradients] = {}
        self._work = Work("", "", [])
        self._first_call = 0
        self._before_unpacking: list[Value] | None = None
        self._arrivals = itertools.count()

    @property
    def owners(self) -> list[int]:
        """For each handle, the entry whose node saved it. A dead one goes with the one before."""
        found = (owning_entry(handle, self._tape.entries) for handle in self._handles)
        return list(itertools.accumulate(found, max))

    def run(self, roots: Sequence[tuple[Node, Start]]) -> None:
        """Survey a backward pass in which each of `roots` gets a gradient."""
        waiting = dependencies([node for node, _ in roots], self._is_ours)
        with self.faking():
            self.foreign.inspect(filter(self._is_ours, waiting))
            for node, start in roots:
                self._seed(node, start)
            ready = [self._queued(node) for node, count in waiting.items() if count == 0]
            heapq.heapify(ready)
            while ready:
                for node in self._visit(heapq.heappop(ready)[-1]):
                    waiting[node] -= 1
                    if waiting[node] == 0:
                        heapq.heappush(ready, self._queued(node))

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in (_torch.no_autocast, _torch.no_function_modes, torch.no_grad, faking):
                stack.enter_context(context())
            for owner, name in _torch.shape_propagation():
                stack.enter_context(intercepted(owner, name, self._unmetered))
            yield

    def sample(self, node: Node, like: Sequence[Layout | None]) -> Work | None:
        """Within `faking`, one node's work on gradients whose dimensions are ordered as these."""
        gradients = [x and strided_like(x, expected(node, i)) for i, x in enumerate(like)]
        try:
            with self._working(node.name(), "", gradients) as made:
                made += map(conformed, leaves(node(*gradients)), node.next_functions)
        except Exception as error:
            log.debug("scaling %s, which does not run on fake tensors: %s", node, error)
            return None
        return self._work

    def kind_of(self, node: Node) -> Kind:
        return Kind.of(node.name(), self.foreign.entries_of(node), self._setting)

    def shapes_of(self, node: Node) -> Hashable:
        """What decides the kernels of one of PyTorch's own nodes: its call and its gradients."""
        edges = [(node, at) for at in range(_torch.input_count(node))]
        edges += [edge for edge in node.next_functions if edge[0] is not None]
        wanted = (_torch.expected_gradient(*edge) for edge in edges)
        shapes = [self._setting if x.is_nested_tensor else tuple(x.shape) for x in wanted]
        return *shapes, *(Kernel.of(entry.call) for entry in self.foreign.entries_of(node))

    def unpack(self, packed: packing.Packed) -> Tensor:
        """Stands in for the pass's own hook."""
        opened = [handle.index for handle in packing.handles_in(packed) if handle.tensor is None]
        if opened and not self._work.handles:
            self._before_unpacking = self._meter.alive(self._first_call)
        self._work.handles += opened
        if type(packed) is packing.Hooked:
            self._work.reads += self._tape.slots_of(packed.withheld())
            if packed.allocates:
                return packing.fake(packed.template)
        with _torch.without_mode(self._meter):
            if type(packed) is packing.Hooked:
                return packing.fake(packed.template)
            return packing.rebuilt(packed, _fake_for)

    def _unmetered(self, original: Any, *args: Any) -> Any:
        with _torch.without_mode(self._meter):
            return original(*args)

    def _is_ours(self, node: Node) -> bool:
        return _torch.sequence_number(node) in self.nodes

    def _queued(self, node: Node) -> tuple[int, int, Node]:
        return -_torch.sequence_number(node), next(self._arrivals), node

    def _seed(self, node: Node, start: Start) -> None:
        position = start.edge[1]
        with self._working(INCOMING, "", []) as made:
            wrapped = type(start.template) is packing.Wrapped
            made.append(packing.fake(start.template) if wrapped else expected(node, position))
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
            made += [conformed(*pair) for pair in zip(found, edges, strict=True)]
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
            return [expected(*edge) if at < count and edge[0] else None for at, edge in edges]
        work = self._work
        with _torch.without_mode(self._meter):
            formula = self.foreign.formula(node, work)
        if formula is not None and not has_stand_in(node, gradients):
            try:
                found = call_formula(formula, node, gradients)
            except Exception as error:  # fake tensors cannot be sparse, or be sized by their data
                log.debug("estimating %s, which does not run on fake tensors: %s", node, error)
            else:
                if formula is node and not any(map(_torch.is_wrapper, gradients)):
                    work.gradients = tuple(x if x is None else Layout.of(x) for x in gradients)
                return found
        return self._estimated(node, gradients)

    def _estimated(self, node: Node, gradients: Gradients) -> Gradients:
        work, self._before_unpacking = self._work, None
        self.results += self.foreign.estimate(node, work)
        found = [edge[0] and self._likely(edge, gradients) for edge in node.next_functions]
        work.kind = self.kind_of(node)
        made_bytes = sum(value.nbytes for value in self._meter.values(found))
        if usage := self._usages.get(work.kind):
            work.calls, work.guessed_bytes = usage.levels, max(0, usage.unmet_bytes - made_bytes)
            return found
        peak_bytes = self._usages.scaled_bytes(work.kind)
        if peak_bytes is None:
            self.guessed[node.name()] = None
            sizes = [value.nbytes for value in self._meter.values([*gradients, *found])]
            peak_bytes = made_bytes + self.foreign.guessed_bytes(node, max(sizes, default=0))
        work.guessed_bytes = 0 if self._lean else max(0, peak_bytes - made_bytes)
        return found

    def _likely(self, edge: tuple[Node, int], gradients: Gradients) -> Tensor:
        """A nested gradient's size is not told, so it is that of what its node's forward made."""
        wanted = _torch.expected_gradient(*edge)
        if not wanted.is_nested_tensor:
            return expected(*edge)
        made = [slot.nbytes for entry in self.foreign.entries_of(edge[0]) for slot in entry.makes]
        sizes = made or [value.nbytes for value in self._meter.values(gradients)]
        count = max(sizes, default=0) // wanted.dtype.itemsize
        return torch.empty(count, dtype=wanted.dtype, device=wanted.device)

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
            in_place = self._is_alone(old, [new, *made]) and is_packed(old)
            with self._working("gradient sum", module, [old, new]) as total:
                total.append(summed(old, new, in_place))
            buffer[position] = total.pop()

    def _leave(self, node: Node, gradients: Gradients) -> None:
        """A gradient goes to a leaf's `.grad`, or to a node from before this step."""
        leaf, module = getattr(node, "variable", None), self._work.module
        for gradient in gradients:
            if gradient is None:
                continue
            values = self._meter.values([gradient])
            if leaf is not None and not self._can_take(leaf, gradient):
                with self._working("gradient copy", module, [gradient]) as made:
                    made.append(gradient.clone(memory_format=torch.contiguous_format))
                values = self._meter.values(made)
            if leaf is not None and frees_gradient(leaf):
                self.works.append(Work("gradient hook", module, values, node=self._number))
            else:
                self.results += values
                self.leaves |= dict.fromkeys(values, id(leaf))

    def _can_take(self, leaf: Tensor, gradient: Tensor) -> bool:
        if leaf.layout is not torch.strided or leaf.is_nested:
            return True
        pairs = zip(leaf.shape, leaf.stride(), gradient.stride(), strict=True)
        alike = all(ours == theirs or size == 1 for size, ours, theirs in pairs)
        pending = (x for buffer in self._buffers.values() for x in buffer)
        return alike and not any(x is gradient for x in pending)

    def _is_alone(self, tensor: Tensor, others: Gradients) -> bool:
        if _torch.view_base(tensor) is not tensor or _torch.is_wrapper(tensor):
            return False
        storage = tensor.untyped_storage()
        pending = (x for buffer in (others, *self._buffers.values()) for x in buffer)
        return not any(x is not None and storage in storages.behind(x) for x in pending)

    @contextlib.contextmanager
    def _working(self, name: str, module: str, gradients: Gradients) -> Iterator[Gradients]:
        """Record one `Work`. The caller puts the tensors that it leaves behind into the list."""
        meter, made = self._meter, []  # type: ignore[var-annotated]
        work = self._work = Work(name, module, meter.values(gradients), node=self._number)
        self._first_call, self._before_unpacking = len(meter.calls), None
        with _torch.only_modes([*_torch.dispatch_modes(), meter]):
            yield made
        work.calls = [*work.calls, *meter.levels(self._first_call, work.reads)]
        work.makes += [value for value in meter.values(made) if value not in work.reads]
        if self._before_unpacking:
            self.works.append(_split_off(work, self._before_unpacking))
        if work.calls or work.handles or work.makes or work.kind:
            self.works.append(work)


def _split_off(work: Work, early: list[Value]) -> Work:
    """What a node makes before it opens a handle is also there while that is recomputed."""
    early_bytes = sum(value.nbytes for value in early)
    before = Work(work.name, work.module, list(work.reads), early, node=work.node)
    work.reads += early
    work.makes = [value for value in work.makes if value not in early]
    work.calls = [(call, level - early_bytes) for call, level in work.calls]
    work.gradients = None
    return before


def _fake_for(handle: Handle) -> Tensor:
    if handle.ref is None and _torch.is_wrapper(handle.tensor):
        return packing.fake(packing.template(handle.tensor))
    return storages.fake_like(handle.layout)
