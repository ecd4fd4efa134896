"""Undoes what a trial forward pass does, so that planning ahead changes nothing."""

from __future__ import annotations

import contextlib
import random
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoremat.capture.tape import storages
from autoremat.compat._higher_order import HigherOrderOperator, InsideMode
from autoremat.compat._torch import set_version, version
from autoremat.compat.reachable import CONTAINERS, reachable
from autoremat.ir import operators
from autoremat.ir.calls import leaves


def rollback(undo: contextlib.ExitStack, *roots: object) -> InsideMode:
    """Make `undo` restore random streams, and attributes and containers reachable from `roots`.

    It also restores the tensors that are written under the returned mode.
    """
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    for thing in reachable(*roots):
        if restore := _restorer(thing):
            undo.callback(restore)
    return _Journal(undo)


def _restorer(thing: Any) -> Callable[[], object] | None:
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return partial(thing.setstate, thing.getstate())
    if isinstance(thing, np.random.RandomState):
        return partial(thing.set_state, thing.get_state())
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return partial(setattr, bits, "state", bits.state)
    if isinstance(thing, CONTAINERS):
        return partial(_refill, thing, _items(thing))
    return None


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if isinstance(container, dict):
        flat = [[x for item in each for x in item] for each in (now, items)]
    else:
        flat = [now, items]
    if len(now) == len(items) and all(a is b for a, b in zip(*flat, strict=True)):
        return
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(items)


class _Journal(InsideMode):
    """Saves each older storage before its first write, and each generator before its first draw."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._safe: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The storages that are saved, or were made in the trial."""
        self._generators: set[torch.Generator] = set()
        self._save_generator(torch.default_generator)
        for generator in torch.cuda.default_generators:
            self._save_generator(generator)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            return self.follow(func, args, kwargs)
        for operand in (*args, *kwargs.values()):
            if isinstance(operand, torch.Generator):
                self._save_generator(operand)
        for tensor in operators.written(func, args, kwargs):
            if storages.is_dense(tensor, fake=False) and tensor.untyped_storage() not in self._safe:
                self._save_tensor(tensor)
        operands = {id(x.untyped_storage()) for x in _dense((args, tuple(kwargs.values())))}
        result = func(*args, **kwargs)
        made = (x.untyped_storage() for x in _dense(result))
        self._safe.update(storage for storage in made if id(storage) not in operands)
        return result

    def _save_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators.add(generator)
            self._undo.callback(generator.set_state, generator.get_state())

    def _save_tensor(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._safe.add(storage)
        self._undo.callback(
            storage.copy_, storages.as_bytes(storage).to("cpu", copy=True).untyped_storage()
        )
        if not tensor.is_inference():
            self._undo.callback(set_version, tensor, version(tensor))


def _dense(operands: Any) -> Iterator[Tensor]:
    tensors = (x for x in leaves(operands) if isinstance(x, Tensor))
    return (tensor for tensor in tensors if storages.is_dense(tensor, fake=False))
