"""One forward pass of a traced step, and what it keeps for its backward passes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoremat import _torch
from autoremat.capture.ir import Layout
from autoremat.capture.outputs import Seeds
from autoremat.rewrite.primitives import get_random_state, set_random_state
from autoremat.rewrite.regions import Region
from autoremat.run.autograd import join
from autoremat.run.backward import Backward
from autoremat.run.executors import run_region
from autoremat.run.programs import Prepared
from autoremat.run.session import CLEARED

if TYPE_CHECKING:
    from autoremat.run.graph import Terms


class Pass:
    """Only its autograd nodes need refer to it, so that it dies with the outputs."""

    def __init__(self, terms: Terms, prepared: Prepared, inputs: Sequence[Any]) -> None:
        self.terms, self.prepared, self.graph = terms, prepared, terms.graph
        self.live = list(inputs)
        self.inputs = list(inputs)
        """As the forward pass saw them."""
        self.kept: dict[str, Any] | None = None
        """None once a backward pass has taken it, or after `shed`."""
        self.nodes: dict[int, weakref.ref[Any]] = {}
        """The autograd node of each differentiable output."""
        self.freed: set[int] = set()
        """The outputs through which no further backward pass can go."""
        self._random_states: dict[torch.device, torch.Generator] = {}
        self._versions: dict[int, int] = {}
        self._read_outputs: list[tuple[int, Tensor, int]] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._backwards: dict[int, Backward] = {}
        self._is_first_backward = True
        self._more_bytes = 0

    def forward(self) -> list[Any]:
        runnable, kept = self.prepared.runnable, dict[str, Any]()
        program, differentiable = runnable.program, bool(self.graph.outputs.order)
        if differentiable:
            self._random_states = {d: get_random_state(d) for d in runnable.random_devices}
        outputs = run_region(program.forward, kept, [*self.inputs, *program.constants])
        outputs = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in outputs]
        if not differentiable:
            return outputs
        with torch.no_grad():
            for index in runnable.copied:
                self.inputs[index] = _copy(self.live[index])
        self.kept = kept
        self._versions = {i: _torch.version(x) for i, x in enumerate(self.live) if _versioned(x)}
        read = program.kept_outputs
        self._read_outputs = [(i, outputs[i], _torch.version(outputs[i])) for i in read]
        self._storages = [weakref.ref(outputs[i].untyped_storage()) for i in runnable.made]
        self.graph.session.in_flight.add(self)
        return join(self, outputs)

    def held_bytes(self) -> int:
        parts = [self.kept or {}, *(backward.kept for backward in self._backwards.values())]
        return _storage_bytes(value for kept in parts for value in kept.values())

    def shed(self) -> None:
        """Keep only the inputs. The backward pass then runs the forward pass again."""
        self._require_saved_outputs_unchanged()
        self.kept, self._read_outputs = None, []

    def reserve_more(self, lasting_bytes: int) -> None:
        """Leave this much more free until the backward pass ends, or raise `BudgetError`."""
        prepared, more_bytes = self.prepared, self._more_bytes + lasting_bytes
        if more_bytes > prepared.spare_bytes and self.live:
            held_bytes = more_bytes + self._held_output_bytes()
            self.terms.rerun(prepared, prepared.runnable.seeds, self.live, held_bytes)
            self.shed()
        self._more_bytes = more_bytes

    def clear(self) -> None:
        self.kept, self.live, self.inputs, self._read_outputs = None, [], [], []
        self._backwards = {}

    def backward(self) -> Backward:
        """The state of the backward pass that is running."""
        task = _torch.graph_task_id()
        if (found := self._backwards.get(task)) is None:
            if not self.live:
                raise RuntimeError(CLEARED)
            found = self._backwards[task] = Backward(self)
            _torch.after_backward(functools.partial(self._end_backward, task))
        return found

    def resume(self, seeds: Seeds) -> tuple[Prepared, dict[str, Any]]:
        """A program for these gradients, and what its forward pass keeps."""
        graph, prepared = self.graph, self.prepared
        served = graph.outputs.serves(prepared.runnable.seeds, seeds)
        edited = any(_torch.version(x) != version for _, x, version in self._read_outputs)
        kept = self.kept if served and not edited else None
        self.shed()
        is_first, self._is_first_backward = self._is_first_backward, False
        if kept is None:
            held_bytes = self._more_bytes + self._held_output_bytes()
            prepared = self.terms.rerun(prepared, seeds, self.live, held_bytes)
            program, kept = prepared.runnable.program, {}
            with self.as_at_first(program.forward) as inputs:
                run_region(program.forward, kept, [*inputs, *program.constants])
        if is_first and not served:
            graph.seeds = seeds
        return prepared, kept

    def changed(self, index: int) -> bool:
        versions = self._versions
        return index in versions and _torch.version(self.live[index]) != versions[index]

    def require_unchanged(self, region: Region) -> None:
        for index in filter(self.changed, region.reads):
            live = self.live[index]
            if self.inputs[index] is live and index not in self.prepared.runnable.written:
                raise RuntimeError(_modified(f"a tensor of shape {list(live.shape)}"))

    @contextlib.contextmanager
    def as_at_first(self, forward: Region) -> Iterator[list[Any]]:
        """Inputs and random streams with which the forward pass repeats, and changes nothing."""
        self.require_unchanged(forward)
        inputs = list(self.inputs)
        for index in self.prepared.runnable.written:
            inputs[index] = _copy(inputs[index])
        current = {device: get_random_state(device) for device in self._random_states}
        try:
            for device, state in self._random_states.items():
                set_random_state(device, state)
            yield inputs
        finally:
            for device, state in current.items():
                set_random_state(device, state)

    def _require_saved_outputs_unchanged(self) -> None:
        for position, output, version in self._read_outputs:
            if position in self.prepared.runnable.saved and _torch.version(output) != version:
                raise RuntimeError(_modified("an output of the model"))

    def _held_output_bytes(self) -> int:
        """The outputs that the caller still holds."""
        return sum(storage.nbytes() for storage in {ref() for ref in self._storages} if storage)

    def _end_backward(self, task: int, retained: bool) -> None:
        backward, outputs = self._backwards.pop(task, None), self.graph.outputs
        if backward is None or retained:
            return
        freed = self.freed = self.freed | backward.arrived
        if all(at in freed or not freed.isdisjoint(outputs.upstream[at]) for at in outputs.order):
            self.clear()


def _storage_bytes(values: Iterable[Any]) -> int:
    storages = {x.untyped_storage() for x in values if isinstance(x, Tensor)}
    return sum(storage.nbytes() for storage in storages)


def _versioned(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_inference()


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, even where they leave gaps or repeat elements."""
    if tensor.is_contiguous():
        return tensor.clone()
    span = Layout.of(tensor).span_bytes // tensor.element_size()
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _modified(what: str) -> str:
    return (
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}, which the backward pass or its recomputation reads. "
        "Change it after the backward pass, or change a copy."
    )
