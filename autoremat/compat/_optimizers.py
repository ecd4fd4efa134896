"""The memory that an optimizer takes, found by stepping a copy of it on the meta device."""

from __future__ import annotations

import copy
import inspect
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoremat.compat import _torch
from autoremat.compat.held import local, stored_bytes

log = logging.getLogger(__name__)

_SETTINGS = bool, int, float, str, tuple, type(None)
# What PyTorch, its schedulers and its GradScaler put on every optimizer.
_OF_PYTORCH = "_optimizer_", "defaults", "state", "param_groups", "step", "grad_scale", "found_inf"


class Appetite(NamedTuple):
    """The memory that an optimizer takes."""

    state_bytes: int
    update_bytes: int
    """What a step needs beyond the state, while it runs."""


def weights_in(optimizer: Optimizer) -> Iterable[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def state_bytes(optimizer: Optimizer, device: torch.device) -> int:
    """The size of the state that the optimizer has on the device now."""
    leaves = _torch.tree_leaves(list(optimizer.state.values()))
    return sum(stored_bytes(x) for x in leaves if isinstance(x, Tensor) and x.device == device)


def appetite(optimizer: Optimizer, wanted: Callable[[Tensor], bool], gpu: bool) -> Appetite | None:
    """The memory for a step of the `wanted` weights, or None if a trial is not safe or fails.

    An optimizer that holds other objects, such as a second optimizer, might change them in a trial.
    """
    own = {name: x for name, x in vars(optimizer).items() if not name.startswith(_OF_PYTORCH)}
    settings = {name: x for name, x in own.items() if isinstance(x, _SETTINGS)}
    if len(settings) < len(own) and not type(optimizer).__module__.startswith("torch.optim"):
        return None
    groups = [_meta_group(group, wanted, gpu) for group in optimizer.param_groups]
    twin = object.__new__(type(optimizer))
    fields = {"defaults": dict(optimizer.defaults), "state": defaultdict(dict)}
    Optimizer.__setstate__(twin, settings | fields | {"param_groups": groups})
    try:
        with torch.no_grad(), _MetaMeter() as meter:
            inspect.unwrap(type(twin).step)(twin)
    except Exception:  # it needs a closure, or has kernels of its own
        log.debug("%s does not step on the meta device", type(twin).__name__, exc_info=True)
        return None
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return Appetite(meter.live_bytes, 0 if is_fused else meter.peak_bytes - meter.live_bytes)


def _meta_group(group: dict[str, Any], wanted: Callable[[Tensor], bool], gpu: bool) -> Any:
    """A parameter group on the meta device, with the `foreach` that the real device would get."""

    def setting(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.item() if value.numel() == 1 else value.to("meta")
        return copy.copy(value)

    twin = _torch.tree_map(setting, {key: x for key, x in group.items() if key != "params"})
    if twin.get("foreach", False) is None:
        twin["foreach"] = gpu
    twin |= {key: False for key in ("fused", "capturable") if key in twin}
    return twin | {"params": [_meta_weight(local(x)) for x in group["params"] if wanted(x)]}


def _meta_weight(like: Tensor) -> nn.Parameter:
    weight = nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"))
    weight.grad = torch.empty_like(weight)
    return weight


class _MetaMeter(_torch.TorchDispatchMode):
    """Counts the bytes of the meta tensors that are made under it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0  # a norm, which scales the update
        result = func(*args, **(kwargs or {}))
        for storage in _meta_storages(result) - _meta_storages((args, kwargs)):
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _freed(self, nbytes: int) -> None:
        self.live_bytes -= nbytes


def _meta_storages(tree: Any) -> set[torch.UntypedStorage]:
    leaves = _torch.tree_leaves(tree)
    return {x.untyped_storage() for x in leaves if isinstance(x, Tensor) and x.is_meta}
