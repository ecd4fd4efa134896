"""Lets a module without weights be traced, and be built without them.

Meta tensors would take other paths than real ones do, such as unfused attention. Fake tensors have
no data either, but claim a real device.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autoremat.capture.made_up import MadeUpData
from autoremat.compat._torch import FakeTensor, FakeTensorMode, tree_leaves, tree_map_only
from autoremat.compat.reachable import weights_of

Result = TypeVar("Result")


def has_no_weights(model: object, examples: Any = ()) -> bool:
    """Whether a parameter, or an example, is on the meta device."""
    given = (*weights_of(model, examples).parameters(), *tree_leaves(examples))
    return any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in given)


def with_fake_weights(model: Any, examples: Any, action: Callable[[Any, Any], Result]) -> Result:
    """`action(model, examples)`, in which only ids and masks have data.

    A module is copied. A function cannot be, so the weights of its modules are swapped meanwhile.
    """
    fake = functools.cache(functools.partial(_fake, FakeTensorMode(allow_non_fake_inputs=True)))
    holder, fakes = weights_of(model, examples), tree_map_only(Tensor, fake, examples)
    if holder is model:
        held = tree_leaves([vars(module) for module in model.modules()])
        memo = {id(x): fake(x) for x in held if isinstance(x, Tensor)}
        return action(copy.deepcopy(model, memo), fakes)
    holder.forward = lambda: action(model, fakes)
    weights = (*holder.named_parameters(), *holder.named_buffers())
    return torch.func.functional_call(holder, {name: fake(x) for name, x in weights})


def _fake(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    parameter = isinstance(tensor, nn.Parameter)
    if not (parameter or tensor.is_meta or tensor.is_floating_point()):
        return tensor.to("cpu", copy=True)
    with mode:
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        if parameter:
            return nn.Parameter(empty, tensor.requires_grad)
        return empty.requires_grad_(tensor.requires_grad)


def dry_run(model: object, examples: Any) -> tuple[AbstractContextManager[None] | None, Any]:
    """If any weight or example is fake: a context to run the model in, and all-fake examples."""
    for tensor in (*tree_leaves(examples), *weights_of(model, examples).parameters()):
        if isinstance(tensor, FakeTensor):
            mode = tensor.fake_mode
            fakes = tree_map_only(_is_real, mode.from_tensor, examples)
            pairs = zip(tree_leaves(fakes), tree_leaves(examples), strict=True)
            return _without_data(mode, MadeUpData(x for x in pairs if _is_real(x[1]))), fakes
    return None, examples


def _is_real(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, FakeTensor)


@contextlib.contextmanager
def _without_data(mode: FakeTensorMode, data: MadeUpData) -> Iterator[None]:
    log = logging.getLogger(FakeTensor.__module__)  # it repeats each error, with a traceback
    with mode, data, _DropsNoLayer(), mock.patch.object(log, "disabled", True):
        yield


class _DropsNoLayer(TorchFunctionMode):
    """LayerDrop branches on `torch.rand([]) < p`. A high draw runs every layer, the worst case."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.numel() == 1:
            return torch.tensor(0.99, dtype=result.dtype).reshape(result.shape)
        return result


@contextlib.contextmanager
def weights_up_to(limit_bytes: float) -> Iterator[None]:
    """Put new parameters on the meta device, once those made so far exceed `limit_bytes`.

    Unlike `torch.device("meta")`, this leaves buffers, inputs and a constructor's own sums real.
    Layers register empty tensors before they fill them, so the memory is never touched.
    """
    placed = WeakIdKeyDictionary()  # a weight that is tied is registered twice
    total_bytes = 0

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal total_bytes
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if parameter not in placed:
            total_bytes += parameter.nbytes
            hollow = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            placed[parameter] = hollow if total_bytes > limit_bytes else None
        return placed[parameter]

    with register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
        yield
