"""Keeps a total budget, by reading what the device holds at each call and leaving it the rest."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from autoremat.budget import Budget
from autoremat.compat import _torch, accelerator
from autoremat.compat._allocator import keep_large_blocks_whole
from autoremat.compat._optimizers import Appetite, appetite, state_bytes, weights_in
from autoremat.compat.free_memory import free_bytes
from autoremat.compat.held import HostTensors, stored_bytes
from autoremat.compat.reachable import weights_of
from autoremat.compat.stacks import trained_module
from autoremat.plan.footprint import ADAM_COPIES, Footprint
from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.planning.headroom import Headroom, is_near_capacity, total_bytes

_LOSS_COPIES = 3  # of the widest output, for a loss that the caller computes from it
_FIRST_SPARE = 0.25  # of what is left, while the outputs' sizes are not known
_NEAR, _SHAVED = 0.92, 0.98  # an earlier aim this near is kept, and a new one is set this much low

_cards: weakref.WeakSet[Card] = weakref.WeakSet()


class Card:
    """The devices that hold one model's weights. The total bounds each of them."""

    def __init__(self, owner: object, budget: Budget, examples: Any) -> None:
        self._budget, self._host = budget, HostTensors()
        self._holder = trained_module(owner) or weights_of(owner, examples)
        self._weights: dict[torch.device, list[Tensor]] = {}
        self._stepped = weakref.WeakSet[Optimizer]()
        self._appetites = weakref.WeakKeyDictionary[Optimizer, dict[Any, Appetite | None]]()
        self._aims: list[int] = []
        self._headroom: Headroom | None = None
        self._step_bytes = 0
        self._unlimit: weakref.finalize[Any, Card] | None = None
        gc.collect()  # garbage would count as held

    def headroom(self, examples: Any, latest: Plan | None, training: bool) -> Headroom:
        """For a call that starts now. `latest` is the plan of the one before."""
        if self._headroom and any(map(accelerator.is_capturing, self._weights)):
            return self._headroom
        inputs = [x for x in _torch.tree_leaves(examples) if isinstance(x, Tensor)]
        if training or not self._weights:
            self._find_weights(inputs)
        each = (self._headroom_on(device, latest, training) for device in self._weights)
        found = min(each, key=lambda headroom: headroom.utmost_bytes)
        found = self._headroom = replace(found, aim_bytes=self._steadied(found.aim_bytes))
        if training:
            self._step_bytes = found.aim_bytes
            _watch_optimizers()
            _cards.add(self)
        return found

    def close(self) -> None:
        _cards.discard(self)
        if self._unlimit is not None:
            self._unlimit()

    def _find_weights(self, inputs: list[Tensor]) -> None:
        """Tensors on the host count only for a model that has none on an accelerator."""
        weights = [*self._holder.parameters(), *self._holder.buffers()]
        weights = [x for x in weights if not nn.parameter.is_lazy(x)]
        devices = {x.device for x in weights or inputs if not x.is_cpu} or {torch.device("cpu")}
        self._weights = {device: [x for x in weights if x.device == device] for device in devices}
        if torch.device("cpu") in devices:
            if self._budget.kind == "total":  # "auto" goes by what is free, whatever holds the rest
                self._host.search()
            self._host.add((*weights, *inputs))

    def _headroom_on(self, device: torch.device, latest: Plan | None, training: bool) -> Headroom:
        footprint, capacity_bytes = self._read(device)
        if not training:
            return Headroom.of(footprint, capacity_bytes)
        spare_bytes = 0 if footprint.optimizer else ADAM_COPIES * footprint.gradient_bytes
        if latest is not None:
            outputs = (latest.problem.tensor_bytes[tensor] for tensor in latest.problem.outputs)
            spare_bytes += _LOSS_COPIES * max(outputs, default=0)
        elif self._budget.kind == "total":
            left_bytes = Headroom.of(footprint, capacity_bytes).utmost_bytes
            spare_bytes = max(spare_bytes, int(_FIRST_SPARE * left_bytes))
        found = Headroom.of(footprint, capacity_bytes, spare_bytes)
        is_tight = device.type == "cuda" and is_near_capacity(footprint, capacity_bytes)
        return replace(found, crowding=self._limit_fragmentation) if is_tight else found

    def _limit_fragmentation(self) -> None:
        """It lasts until the model is restored or freed."""
        if self._unlimit is None:
            self._unlimit = weakref.finalize(self, keep_large_blocks_whole())
            self._unlimit.atexit = False

    def _read(self, device: torch.device) -> tuple[Footprint, int]:
        """What the device holds now, and the most that this process could hold there."""
        weights, optimizers = self._weights[device], list(self._stepped)
        trainable = [x for x in weights if x.requires_grad]
        known = (x for each in optimizers for x in self._appetites.get(each, {}).values() if x)
        footprint = Footprint(
            weight_bytes=_bytes(weights),
            gradient_bytes=_bytes(trainable),
            held_gradient_bytes=_bytes(x for x in trainable if x.grad is not None),
            optimizer=" and ".join(sorted({type(each).__name__ for each in optimizers})),
            state_bytes=sum(state_bytes(each, device) for each in optimizers),
            update_bytes=max((each.update_bytes for each in known), default=0),
        )
        on_host = device.type == "cpu"
        held_bytes = (
            self._host.held_bytes if on_host else torch.accelerator.memory_allocated(device)
        )
        held_bytes = max(held_bytes, footprint.held_bytes)
        is_unlimited = on_host and self._budget.amount > 1  # a size stands, whatever is free
        capacity_bytes = sys.maxsize if is_unlimited else held_bytes + free_bytes(device)
        limit_bytes = total_bytes(self._budget, capacity_bytes, footprint.weight_bytes)
        other_bytes = held_bytes - footprint.held_bytes
        return replace(footprint, other_bytes=other_bytes, total_bytes=limit_bytes), capacity_bytes

    def _steadied(self, aim_bytes: int) -> int:
        """An earlier aim if one is near, since each new budget would need a new plan."""
        near = [earlier for earlier in self._aims if _NEAR * aim_bytes <= earlier <= aim_bytes]
        if not near:
            self._aims += (near := [max(1, int(_SHAVED * aim_bytes))])
        return max(near)

    def require_room(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Raise `BudgetError` if the step that the optimizer is about to take would not fit."""
        for device in self._devices_of(optimizer):
            if not accelerator.is_capturing(device):
                self._require_room_on(device, optimizer, has_closure)

    def _require_room_on(self, device: torch.device, optimizer: Optimizer, closure: bool) -> None:
        def wanted(x: Tensor) -> bool:
            has_gradient = x.requires_grad if closure else x.grad is not None
            return x.device == device and (has_gradient or bool(optimizer.state.get(x)))

        weights = list(filter(wanted, weights_in(optimizer)))
        known, key = self._appetites.setdefault(optimizer, {}), (device, _bytes(weights))
        if key not in known:
            known[key] = appetite(optimizer, wanted, gpu=device.type != "cpu")
        if (found := known[key]) is None:
            return
        if device.type == "cpu":
            self._host.add((*weights, *_torch.tree_leaves(list(optimizer.state.values()))))
        now, old_bytes = self._read(device)[0], state_bytes(optimizer, device)
        new_bytes = max(0, found.state_bytes - old_bytes)
        unseen_bytes = 0 if optimizer in self._stepped else old_bytes  # loaded from a checkpoint
        coming_bytes = _bytes(x for x in weights if x.grad is None) if closure else 0
        then = replace(
            now,
            optimizer=now.optimizer or type(optimizer).__name__,
            gradient_bytes=now.held_gradient_bytes + coming_bytes,
            state_bytes=now.state_bytes + unseen_bytes + new_bytes,
            other_bytes=max(0, now.other_bytes - unseen_bytes),
            update_bytes=found.update_bytes,
        )
        if then.total_bytes is not None and then.updating_bytes > then.total_bytes:
            raise refusal.of_update(then, self._step_bytes)
        if new_bytes and device.type != "cpu":  # or the state would pin the activations' segments
            torch.accelerator.empty_cache()

    def note_step(self, optimizer: Optimizer) -> None:
        if self._devices_of(optimizer):
            self._stepped.add(optimizer)

    def _devices_of(self, optimizer: Optimizer) -> list[torch.device]:
        """Those on which it trains some of this model's weights."""
        trained = set(map(id, weights_in(optimizer)))
        return [at for at, held in self._weights.items() if not trained.isdisjoint(map(id, held))]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(stored_bytes, tensors))


@functools.cache
def _watch_optimizers() -> None:
    @torch.compiler.disable
    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """An optimizer that steps inside the backward pass cannot be stopped without loss."""
        for card in list(_cards) if _torch.graph_task_id() == -1 else ():
            card.require_room(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    @torch.compiler.disable
    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for card in list(_cards):
            card.note_step(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
