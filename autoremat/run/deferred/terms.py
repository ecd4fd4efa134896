"""The record of what a deferred tensor stands for: calls of torch functions on real tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autoremat.compat import _fsdp, _torch
from autoremat.ir.calls import Layout

if TYPE_CHECKING:
    from autoremat.run.deferred.room import Room

_WORTH_COPYING_BYTES = 1 << 20


class Leaf:
    """A real operand, with the values that it had when the call was made.

    The values are a copy-on-write twin, which costs nothing until someone writes to the operand.
    So logits that are read after the optimizer's step still come from the weights before it.
    """

    def __init__(self, source: Tensor) -> None:
        self.source = source
        """The caller's tensor, which gets the gradient."""
        self.layout = Layout.of(source)
        self.differentiable = source.requires_grad
        self.is_weight = isinstance(_torch.view_base(source), nn.Parameter)
        # A copy-on-write storage does not survive being resized to nothing.
        is_resized = self.is_weight and _fsdp.is_fsdp_gathered(_torch.view_base(source))
        self._value = source.detach().clone() if is_resized else _snapshot(source.detach())
        self._version = _version(self._value)
        if self.is_weight and self._is_exposed and not isinstance(source, _torch.FakeTensor):
            _copy_before_optimizers().add(self)

    @property
    def copied_bytes(self) -> int:
        """The size of its own copy, or 0 while it shares the operand's memory."""
        shared = self._is_exposed or _torch.is_copy_on_write(self.source)
        return 0 if shared else self._value.nbytes

    @property
    def _is_exposed(self) -> bool:
        return self._value.untyped_storage() is self.source.untyped_storage()

    def copy(self) -> None:
        self._value = self.value.clone()
        self._version = _version(self._value)

    @property
    def value(self) -> Tensor:
        if _version(self._value) != self._version:
            raise RuntimeError(
                f"A tensor of shape {list(self.layout.shape)} has been modified by an inplace "
                "operation before the result that autoremat deferred was computed from it. "
                "Change a copy of it."
            )
        return self._value


@functools.cache
def _copy_before_optimizers() -> weakref.WeakSet[Leaf]:
    """The leaves to copy before an optimizer steps, as their memory cannot be copy-on-write."""
    leaves = weakref.WeakSet[Leaf]()

    def copy(*_: Any) -> None:
        while leaves:
            if (leaf := leaves.pop()).differentiable:
                leaf.copy()

    register_optimizer_step_pre_hook(torch.compiler.disable(copy))
    return leaves


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy-on-write twin of an operand.

    A small part of a large storage is copied now, since a write would copy all of that storage.
    """
    if isinstance(tensor, _torch.FakeTensor):
        return tensor
    if tensor.untyped_storage().nbytes() > 2 * tensor.nbytes:
        return tensor.clone()
    try:
        return _torch.lazy_clone(tensor)
    except RuntimeError:  # NumPy's memory, or a mapped file's
        return tensor.clone() if tensor.nbytes <= _WORTH_COPYING_BYTES else tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)


@dataclass(eq=False)
class Term:
    """One result of one call. Each tensor among its arguments is a `Term` or a `Leaf`."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layout: Layout
    differentiable: bool
    autocast: torch.dtype | None = None
    pick: int | None = None
    """Which result it is, if the call has several."""
    by_row: bool = False
    """Whether each row depends on the same row of the first argument, and on no other row."""
    rooms: tuple[Room, ...] = ()
    """The rooms of the model calls whose heads it comes from."""
    observed: bool = False
    """Whether the caller looks at its gradient, which must then exist whole."""
    filled: bool = False
    """Whether its tensor has values."""
    tensor: weakref.ref[Tensor] | None = field(default=None, repr=False)
    """The deferred tensor, for as long as the caller holds it."""
    version: int = 0
    """The tensor's version counter, by which an edit in place shows."""
    parts: tuple[Term, ...] = ()
    """The edited views that it was made from. Later work may use them and bypass this term."""

    @property
    def operands(self) -> list[Term | Leaf]:
        return [x for x in atoms((self.args, self.kwargs)) if isinstance(x, Term | Leaf)]

    def unedited_tensor(self) -> Tensor | None:
        tensor = None if self.tensor is None else self.tensor()
        return tensor if tensor is not None and _version(tensor) == self.version else None

    def observe(self) -> None:
        self.observed = True
        for part in self.parts:
            part.observe()


def nbytes(layout: Layout) -> int:
    return layout.numel * layout.dtype.itemsize


def walk(
    terms: Iterable[Term], descends: Callable[[Term], bool] = lambda _: True
) -> list[Term | Leaf]:
    """The terms and all that they come from, each after its operands."""
    found: dict[Term | Leaf, None] = {}
    for term in terms:
        _visit(term, descends, found)
    return list(found)


def _visit(node: Term | Leaf, descends: Callable[[Term], bool], found: dict[Any, None]) -> None:
    """The recursion of `walk`. A closure would be a reference cycle, and hold the leaves."""
    if node not in found:
        for operand in node.operands if isinstance(node, Term) and descends(node) else ():
            _visit(operand, descends, found)
        found[node] = None


def atoms(arguments: Any) -> Iterator[Any]:
    """The leaves of a torch function's arguments, the bounds of slices included."""
    if isinstance(arguments, tuple | list):
        for item in arguments:
            yield from atoms(item)
    elif isinstance(arguments, dict):
        yield from atoms(list(arguments.values()))
    elif isinstance(arguments, slice):
        yield from (arguments.start, arguments.stop, arguments.step)
    else:
        yield arguments


def mapped(change: Callable[[Any], Any], arguments: Any) -> Any:
    """The arguments with `change` applied to each of their `atoms`."""
    if isinstance(arguments, list):
        return [mapped(change, item) for item in arguments]
    if isinstance(arguments, tuple):
        return tuple([mapped(change, item) for item in arguments])
    if isinstance(arguments, dict):
        return {name: mapped(change, item) for name, item in arguments.items()}
    if isinstance(arguments, slice):
        return slice(change(arguments.start), change(arguments.stop), change(arguments.step))
    return change(arguments)
