"""Defers output heads in code that is not traced, by watching its matrix products."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoremat.capture.tape.inputs import Inputs, tensors_in
from autoremat.compat import _torch
from autoremat.compat.intercept import intercepted
from autoremat.cost.reserve import NO_RESERVE, Reserve, reserve_instead, reserving
from autoremat.plan.plan import Plan
from autoremat.run.deferred import _subclass, functions
from autoremat.run.deferred.deferral import Deferral
from autoremat.run.deferred.heads import (
    PRODUCTS,
    Head,
    is_worth_deferring,
    must_be_head,
    reserve_for,
)
from autoremat.run.deferred.memory import is_hollow, term_of
from autoremat.run.deferred.node import sources
from autoremat.run.deferred.room import Room
from autoremat.run.deferred.tensor import Deferred, defer_head
from autoremat.run.deferred.terms import Leaf
from autoremat.run.recorded import Recorded
from autoremat.run.recorded.running import running_pass

_NOTICEABLE = 256  # logits matter if so many of them are as large as all that the step saves
_MOST_IDLE = 256


class _Watch(TorchFunctionMode):
    def __init__(self, room: Room) -> None:
        super().__init__()
        self.room = room
        self.saw_a_head = False
        self.breaks_at: tuple[tuple[int, ...], ...] = ()
        """The shapes of the weights whose products Dynamo must leave out of its graphs."""
        self._latest: tuple[weakref.ref[Tensor], int] | None = None
        """The result of the latest product, and the width of what it was made from."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in PRODUCTS or len(args) < 2:
            return func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            if self.breaks_at and tuple(args[1].shape) in self.breaks_at:
                _subclass.graph_break()
            return func(*args, **(kwargs or {}))
        if (result := self._deferred(func, args, kwargs or {})) is None:
            result = func(*args, **(kwargs or {}))
            if type(result) is Tensor and type(args[0]) is Tensor and not args[0].is_nested:
                self._latest = weakref.ref(result), args[0].shape[-1]
        return result

    def _width_behind(self, hidden: Tensor, width: int) -> int:
        """The width that a product starts from. For LoRA's second product, that of the first."""
        if self._latest is None or self._latest[0]() is not hidden:
            return width
        return max(width, self._latest[1])

    def _deferred(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        hidden, weight, room = args[0], args[1], self.room
        if not (isinstance(hidden, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2):
            return None
        classes, width = weight.shape if func is _subclass.linear else reversed(weight.shape)
        is_head = must_be_head(self._width_behind(hidden, width), classes)
        if not is_head or (width, classes) in room.deferral.read_whole:
            return None
        self.saw_a_head = True
        if not (
            self._may_wait(hidden, weight) and is_worth_deferring(hidden.numel() // width, classes)
        ):
            return None
        if (logits := defer_head(func, args, kwargs, room)) is None:
            return None
        head = Head.of(hidden.shape, weight, logits)
        if not self._gains(head):
            return None
        room.heads.append(head)
        room.deferral.head_shapes.add(tuple(weight.shape))
        room.hold([] if running_pass() else [hidden])
        return logits

    def _may_wait(self, hidden: Tensor, weight: Tensor) -> bool:
        """Whether a product can be deferred. In a custom `Function` or a checkpoint it cannot."""
        return (
            functions.is_plain(hidden)
            and isinstance(_torch.view_base(weight), nn.Parameter)
            and not (_torch.inside_custom_function() or _torch.inside_func_transform())
            and _torch.innermost_hooks() == self.room.hooks
            and (self.room.training or not torch.is_grad_enabled())
        )

    def _gains(self, head: Head) -> bool:
        """Whether the budget is tight, and the logits are large enough to matter."""
        deferral, run = self.room.deferral, running_pass()
        saved_bytes = run.saved_bytes() if run else 0
        work_bytes = head.logits_bytes + 2 * deferral.spare_logits * head.float_bytes
        # A loss that the model computes itself is still to come, beside the caller's work.
        is_tight = saved_bytes + work_bytes > deferral.limit_bytes()
        return is_tight and _NOTICEABLE * head.float_bytes >= saved_bytes

    def unnoticed(self, has_torch_function: Callable[..., bool], tensors: Any) -> bool:
        """`has_torch_function` as it would be without this mode.

        PyTorch's transformer layers give up their inference kernels when they notice a mode.
        """
        if _subclass.innermost_function_mode() is not self:
            return has_torch_function(tensors)
        with _subclass.without_function_mode():
            return has_torch_function(tensors)


def break_graphs_at_heads() -> None:
    """Have the running call's heads stay outside Dynamo's graphs, so that they can be deferred."""
    if isinstance(watch := _subclass.innermost_function_mode(), _Watch):
        watch.breaks_at = tuple(sorted(watch.room.deferral.head_shapes))


def has_deferred() -> bool:
    """Whether the running call has deferred a head, whose result Dynamo must not meet."""
    watch = _subclass.innermost_function_mode()
    return isinstance(watch, _Watch) and bool(watch.room.heads)


class Watched:
    """Calls a function with its heads deferred. Calls like one without any are not watched."""

    def __init__(self, deferral: Deferral, forward: Callable[..., Any], exact: bool) -> None:
        self.deferral, self._forward, self.exact = deferral, forward, exact
        self._off = exact or not _may_have_head(deferral.session.model)
        self._idle: set[Hashable] = set()

    def __call__(self, args: Any, kwargs: Any) -> tuple[Any, Room | None]:
        """The result, and its room if anything was deferred."""
        if self._off or not self._idle.isdisjoint(keys := self._keys(args, kwargs)):
            return self._forward(*args, **kwargs), None
        watch = _Watch(Room(self.deferral))
        try:
            with _watching(watch):
                output = self._forward(*args, **kwargs)
        except BaseException:
            watch.room.close()
            raise
        if not watch.room.heads:
            self._idle = self._idle if len(self._idle) < _MOST_IDLE else set()
            self._idle.add(keys[watch.saw_a_head])
        return output, watch.room if watch.room.heads else None

    def _keys(self, args: Any, kwargs: Any) -> tuple[Hashable, Hashable]:
        """A key for the calls that take the same path, and one for those of the same sizes too."""
        inputs, session = Inputs.of(args, kwargs), self.deferral.session
        path = inputs.kind, inputs.options, getattr(session.model, "training", None)
        return path, (path, inputs.sizes, session.planner.budget_bytes)


@contextlib.contextmanager
def _watching(watch: _Watch) -> Iterator[None]:
    if watch.room.training:
        with watch:
            yield
    else:
        with watch, intercepted(torch.overrides, "has_torch_function", watch.unnoticed):
            yield


def _may_have_head(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return True
    weights = (x for x in model.parameters() if nn.parameter.is_lazy(x) or x.dim() == 2)
    return any(nn.parameter.is_lazy(x) or must_be_head(*sorted(x.shape)) for x in weights)


class DeferringRecorded:
    """A recorded step that ends at its heads' operands, and leaves room for the work on them."""

    def __init__(self, watched: Watched) -> None:
        self._watched, self._session = watched, watched.deferral.session
        self._recorded = Recorded(self._session, self._forward, exact=watched.exact)

    def __call__(self, args: Any, kwargs: Any, notes: Sequence[str] = ()) -> Any:
        call = _Call()
        with reserving(NO_RESERVE):
            self._recorded((call, *args), kwargs, notes)
        if call.room is not None and call.run is not None and self._session.latest is not None:
            call.room.begin(self._session.latest, call.reserve, call.run, call.operands)
        elif call.room is not None:
            call.room.close()
        return call.output

    def plan(self, args: Any, kwargs: Any, notes: Sequence[str] = ()) -> Plan:
        with reserving(NO_RESERVE):
            return self._recorded.plan((_Call(), *args), kwargs, notes)

    def _forward(self, call: _Call, /, *args: Any, **kwargs: Any) -> Any:
        call.output, room = self._watched(args, kwargs)
        if room is None:
            return call.output
        returned = tensors_in(call.output)
        hollow = [term_of(x) for x in returned if is_hollow(x)]
        leaves = (x for term in hollow for x in sources(term) if isinstance(x, Leaf))
        call.operands = [x.source for x in leaves if not x.is_weight]
        early_bytes = max(0, room.own_bytes - room.lasting_bytes)
        room.keep("hidden states", sum(head.hidden_bytes for head in room.heads))
        call.operands += [x for x in returned if type(x) is not Deferred]
        call.room, call.run = room, running_pass()
        reserve = self._watched.deferral.reserve(room.heads, _reserve(room))
        call.reserve = replace(reserve, early_bytes=early_bytes)
        reserve_instead(call.reserve)
        return call.operands


class _Call:
    """Carries the model's own result past the recorded step."""

    output: Any = None
    room: Room | None = None
    run: Any = None
    reserve = NO_RESERVE
    operands: list[Tensor]


def _reserve(room: Room) -> Reserve:
    """The memory to leave for the heads. The gradients of the model's own loss exist already."""
    reserve = reserve_for(room.heads, room.session.planner.budget_bytes)
    reserve = replace(reserve, unplanned_bytes=max(reserve.unplanned_bytes, room.unplanned_bytes))
    if not room.has_loss:
        return reserve
    return replace(reserve, turn_bytes=reserve.turn_bytes + reserve.lasting_bytes, lasting_bytes=0)
