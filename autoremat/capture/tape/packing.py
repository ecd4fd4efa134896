"""Takes a saved tensor apart into the dense tensors that a tape can make again.

A `DTensor`, a jagged tensor or a quantized one is a wrapper around dense tensors. The caller's own
pack hook may also have turned a saved tensor into others, such as a copy in half precision.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.tape import storages
from autoremat.capture.tape.handles import Handle
from autoremat.capture.tape.inputs import contents, tensors_in
from autoremat.capture.tape.storages import Witness
from autoremat.compat import _torch
from autoremat.ir.calls import Layout

_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Wrapped:
    """A tensor subclass, with something else in place of each of its inner tensors."""

    kind: Any
    context: Any
    size: torch.Size
    strides: tuple[int, ...]
    parts: dict[str, Any]
    whole: dict[str, Any]
    """What stays as it is. A jagged tensor's offsets are compared by identity."""
    witness: Witness | None

    @classmethod
    def of(
        cls, tensor: Any, take: Callable[[Tensor], Any], witness: Witness | None = None
    ) -> Wrapped:
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        whole = {name: x for name, x in inner.items() if not _holds_data(x)}
        parts = {name: take(x) for name, x in inner.items() if name not in whole}
        return cls(type(tensor), context, tensor.size(), tensor.stride(), parts, whole, witness)


@dataclass(frozen=True, eq=False)
class Hooked:
    """What the caller's pack hook returned, with handles in place of its tensors."""

    packed: Any
    unpack: Callable[[Any], Tensor]
    template: Any
    allocates: bool
    """Whether `unpack` has to make the tensor anew."""

    @classmethod
    def of(
        cls,
        tensor: Tensor,
        packed: Any,
        unpack: Callable[[Any], Tensor],
        take: Callable[[Tensor], Any],
    ) -> Hooked:
        allocates = storages.behind(tensor).isdisjoint(_storages_in(packed))
        return cls(_emptied(packed, tensor.device, take), unpack, template(tensor), allocates)

    def withheld(self) -> set[torch.UntypedStorage]:
        """What the caller's own lists and objects hold now, which no plan can drop."""
        return _storages_in(self.packed)


Packed = Handle | Wrapped | Hooked


def template(tensor: Tensor) -> Layout | Wrapped:
    """All that `fake` needs to know of a tensor."""
    if _torch.is_wrapper(tensor):
        return Wrapped.of(tensor, template)
    if tensor.layout is torch.strided and not tensor.is_nested:
        return Layout.of(tensor)
    return Layout((1,), (1,), 0, tensor.dtype, tensor.device)


def fake(like: Layout | Wrapped) -> Tensor:
    """Under a fake mode, a tensor like a template's."""
    return rebuilt(like, storages.fake_like)


def rebuilt(packed: Any, give: Callable[[Any], Tensor]) -> Tensor:
    """The tensor that was taken apart, with what `give` returns for each dense part."""
    if type(packed) is Hooked:
        return packed.unpack(_refilled(packed.packed, give))
    if type(packed) is not Wrapped:
        return give(packed)
    if packed.witness is not None:
        packed.witness.require_unchanged(packed.size)
    inner = {name: rebuilt(part, give) for name, part in packed.parts.items()} | packed.whole
    return packed.kind.__tensor_unflatten__(inner, packed.context, packed.size, packed.strides)


def handles_in(packed: Any) -> Iterator[Handle]:
    if type(packed) is Handle:
        yield packed
    elif type(packed) is Hooked:
        yield from handles_in(packed.packed)
    elif type(packed) in (Wrapped, tuple):
        for part in packed.parts.values() if type(packed) is Wrapped else packed:
            yield from handles_in(part)


def callers_hooks() -> _torch.Hooks | None:
    """The saved-tensor hooks in force, unless they only recompute, which a plan does better."""
    hooks = _torch.innermost_hooks()
    owner = getattr(hooks and hooks[0], "__module__", None) or ""
    return None if owner.startswith(("torch.utils.checkpoint", "autoremat.")) else hooks


def _storages_in(packed: Any) -> set[torch.UntypedStorage]:
    """Those in containers, and in the attributes of an object."""
    objects = (x for x in contents(packed) if not isinstance(x, Handle | Tensor))
    attributes = [getattr(x, "__dict__", None) for x in objects]
    return set().union(*map(storages.behind, tensors_in((packed, attributes))))


def _emptied(packed: Any, device: torch.device, take: Callable[[Tensor], Any]) -> Any:
    """A pack hook's result, with `take` of each tensor. Lists and objects may change, and stay."""
    if type(packed) is tuple:
        return tuple(_emptied(item, device, take) for item in packed)
    bare = _torch.is_wrapper(packed) or (type(packed) is Tensor and not vars(packed))
    return take(packed) if bare and packed.device == device else packed


def _refilled(packed: Any, give: Callable[[Any], Tensor]) -> Any:
    if type(packed) is tuple:
        return tuple(_refilled(item, give) for item in packed)
    return rebuilt(packed, give) if isinstance(packed, Packed) else packed


def _holds_data(inner: Any) -> bool:
    return isinstance(inner, Tensor) and inner.dtype not in _INDEX_TYPES and inner.numel() > 0
