"""Joins a rewritten step to autograd.

Each backward region is one autograd node, whose edges lead to the weights and inputs it delivers
gradients to and, through an empty token, to the next region. So gradients reach `.grad` and hooks
as they are completed. All other tensors pass through `Pass.kept`, because the engine would hold a
node's incoming tensors until the node returned.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoremat import _torch
from autoremat.capture.ir import Layout
from autoremat.rewrite.primitives import get_random_state, set_random_state
from autoremat.rewrite.regions import Program, Region
from autoremat.run.session import CLEARED, Session


@dataclass(frozen=True)
class Runnable:
    """A program for the gradient of at most one output, and how to guard and repeat its inputs."""

    program: Program
    eager: Callable[..., Sequence[Any]]
    """The same forward pass under ordinary autograd."""
    copied: tuple[int, ...]
    """Inputs that the backward pass reads from copies."""
    written: tuple[int, ...]
    """Inputs that the forward pass updates, and whose values decide nothing else."""
    random_devices: tuple[torch.device, ...]
    bystanders: tuple[int, ...]
    """The other differentiable outputs."""
    detour: Callable[[Callable[..., Any], int], Callable[..., Any]]
    """Plans a function in what the budget leaves beside so many bytes, for when one is used."""


class Pass:
    """One forward pass, and what it keeps. Only its autograd nodes refer to it."""

    def __init__(self, runnable: Runnable, inputs: Sequence[Any], session: Session) -> None:
        self.runnable, self.program, self.session = runnable, runnable.program, session
        self.live = [*inputs, *self.program.constants]
        self.inputs = list(self.live)
        """As the forward pass saw them."""
        self.kept: dict[str, Any] = {}
        self.random_states = [get_random_state(device) for device in runnable.random_devices]
        self.versions: dict[int, int] = {}
        self.watched: list[tuple[Tensor, int]] = []
        """The outputs that the backward pass reads, with their versions."""
        self.spent = False
        self.differentiable: dict[int, Tensor | None] | None = None
        """The gradients, where ordinary autograd had to find them, as for `create_graph=True`."""
        self.unreached: list[int] = []
        """The inputs that only bystanders could give a gradient."""
        self.outside_bytes = 0
        """Held whatever the backward pass does."""

    def forward(self) -> list[Any]:
        outputs = list(self._run(self.program.forward, self.inputs))
        outputs = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in outputs]
        if not self.program.backward:
            return outputs
        with torch.no_grad():
            for index in self.runnable.copied:
                self.inputs[index] = _copy(self.live[index])
        self.versions = {i: _torch.version(x) for i, x in enumerate(self.live) if _versioned(x)}
        self.watched = [(outputs[i], _torch.version(outputs[i])) for i in self.program.kept_outputs]
        self.session.in_flight.add(self)

        (index,) = self.program.incoming
        token = outputs[index].new_empty(0)
        for region in reversed(self.program.backward):
            token = _RegionNode.apply(self, region, token, *(self.live[i] for i in region.delivers))
        tied = {i: outputs[i] for i in (index, *self.runnable.bystanders)}
        if self.runnable.bystanders:
            self._notice_bystanders(outputs)
        results = _OutputNode.apply(self, tied, token, *(self.live[i] for i in self.unreached))
        for position, result in zip(tied, results, strict=True):
            outputs[position] = result
        return outputs

    def _notice_bystanders(self, outputs: list[Any]) -> None:
        reached = {index for region in self.program.backward for index in region.delivers}
        self.unreached = [
            index
            for index, x in enumerate(self.live)
            if isinstance(x, Tensor) and x.requires_grad and index not in reached
        ]
        copies = (self.inputs[index] for index in self.runnable.copied)
        self.outside_bytes = _storage_bytes([*outputs, *copies])

    def held_bytes(self) -> int:
        return _storage_bytes(self.kept.values())

    def clear(self) -> None:
        self.kept, self.live, self.inputs, self.watched = {}, [], [], []

    def begin_backward(self, given: dict[int, Tensor], layout: Layout) -> None:
        if not self.live:
            raise RuntimeError(CLEARED)
        _torch.after_backward(self._end_backward)
        spent, self.spent = self.spent, True
        gradient, planned = next(iter(given.values())), given.keys() == self.program.incoming.keys()
        if torch.is_grad_enabled() or _torch.is_batched(gradient) or not planned:
            self.kept = {}
            self.differentiable = self._differentiable_gradients(given, planned)
            return
        if spent:  # a retained graph keeps only its inputs, and so keeps to the budget too
            self.kept = {}
            with self._as_at_first() as inputs:
                self._run(self.program.forward, inputs)
        elif any(_torch.version(output) != version for output, version in self.watched):
            raise RuntimeError(_modified("an output of the model"))
        if not layout.agrees_with(gradient.stride()):
            gradient = gradient.new_empty_strided(layout.shape, layout.strides).copy_(gradient)
        (key,) = self.program.incoming.values()
        self.kept[key] = gradient

    def gradients(self, region: Region) -> Sequence[Tensor | None]:
        if self.differentiable is not None:
            return [self.differentiable[index] for index in region.delivers]
        if not self.live:
            raise RuntimeError(CLEARED)
        self._require_unchanged(region)
        self.session.stats.regions_recomputed += region.recomputed_ops > 0
        self.session.stats.ops_recomputed += region.recomputed_ops
        return self._run(region, self.inputs)

    def _end_backward(self, retained: bool) -> None:
        self.kept, self.watched, self.differentiable = {}, [], None
        if not retained:
            self.clear()

    def _run(self, region: Region, inputs: Sequence[Any]) -> Any:
        try:
            with torch.no_grad(), _torch.no_autocast():
                return region.module.forward(self.kept, *[inputs[i] for i in region.reads])
        except Exception as error:
            self.kept = {}
            _name_the_place(error, region)
            raise

    def _changed(self, index: int) -> bool:
        return index in self.versions and _torch.version(self.live[index]) != self.versions[index]

    def _require_unchanged(self, region: Region) -> None:
        for index in region.reads:
            live = self.live[index]
            exposed = self.inputs[index] is live and index not in self.runnable.written
            if exposed and self._changed(index):
                raise RuntimeError(_modified(f"a tensor of shape {list(live.shape)}"))

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[list[Any]]:
        """Inputs and random streams with which the forward pass repeats, and changes nothing."""
        self._require_unchanged(self.program.forward)
        inputs = list(self.inputs)
        for index in self.runnable.written:
            inputs[index] = _copy(inputs[index])
        devices = self.runnable.random_devices
        current = [get_random_state(device) for device in devices]
        try:
            for device, state in zip(devices, self.random_states, strict=True):
                set_random_state(device, state)
            yield inputs
        finally:
            for device, state in zip(devices, current, strict=True):
                set_random_state(device, state)

    def _differentiable_gradients(
        self, given: dict[int, Tensor], planned: bool
    ) -> dict[int, Tensor | None]:
        def used_outputs(*inputs: Any) -> list[Tensor]:
            outputs = self.runnable.eager(*inputs)
            return [outputs[position] for position in given]

        held_bytes = self.outside_bytes + _storage_bytes(given.values())
        run = used_outputs if planned else self.runnable.detour(used_outputs, held_bytes)
        wanted = [index for region in self.program.backward for index in region.delivers]
        wanted += self.unreached
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), _torch.no_vmap(), self._as_at_first() as inputs:
            for index in wanted:  # aliases, so that no hook fires and no input leads to another
                live = self.live[index]
                edited = self._changed(index)
                inputs[index] = (
                    inputs[index] + (live - live.detach()) if edited else live.view_as(live)
                )
            outputs = run(*inputs[: len(inputs) - len(self.program.constants)])
        leaves, gradients = [inputs[index] for index in wanted], list(given.values())
        found = torch.autograd.grad(
            outputs, leaves, gradients, None, create_graph, allow_unused=True
        )
        return dict(zip(wanted, found, strict=True))


class _OutputNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: Pass, outputs: dict[int, Tensor], token: Tensor, *_unreached: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.state, ctx.positions = state, list(outputs)
        ctx.layout = Layout.of(outputs[ctx.positions[0]])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token)
        return tuple(output.detach() for output in outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (token,) = ctx.saved_tensors  # raises autograd's own error if the graph has been freed
        state: Pass = ctx.state
        given = {at: x for at, x in zip(ctx.positions, gradients, strict=True) if x is not None}
        if given:
            state.begin_backward(given, ctx.layout)
        unreached = map((state.differentiable or {}).get, state.unreached)
        return None, None, token.detach() if given else None, *unreached


class _RegionNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Pass, region: Region, token: Tensor, *_inputs: Tensor) -> Tensor:
        ctx.state, ctx.region = state, region
        ctx.set_materialize_grads(False)
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        if token is None:
            return (None,) * (3 + len(ctx.region.delivers))
        return None, None, token, *ctx.state.gradients(ctx.region)


def _storage_bytes(values: Iterable[Any]) -> int:
    tensors = (x for x in values if isinstance(x, Tensor) and not _torch.is_batched(x))
    storages = {x.untyped_storage() for x in tensors}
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


def _name_the_place(error: Exception, region: Region) -> None:
    """Add the user's module and line, found from the innermost generated line that failed."""
    modules = {module.forward.__code__: module for module in region.modules}
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    for module, number in ((modules[f.f_code], n) for f, n in frames if f.f_code in modules):
        name = re.split(r"\W", module.code.splitlines()[number - 1].strip())[0]
        for node in module.graph.nodes:
            if node.name == name and "module" in node.meta:
                place = f"`{node.meta['module']}`" if node.meta["module"] else "the top module"
                error.add_note(f"Raised in {place}, at {node.meta['source']}.")
        return
