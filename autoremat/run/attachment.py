"""Where one call of `optimize` attaches to a model, a trainer or a function.

Each method that can begin a step is a `Site`, with a runner and plans of its own. Those of the
optimized object are its `forward`, Lightning's `training_step` or a trainer's `compute_loss`. Its
submodules are sites too, since a trainer may call a backbone and never the model around it. So is
a wrapper that PEFT later puts around it, and the loss of a trainer that runs several passes.
"""

from __future__ import annotations

import functools
import glob
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from autoremat.budget import Budget, parse_budget
from autoremat.compat import _modules, _torch
from autoremat.compat.gradient_hooks import accumulating
from autoremat.compat.stacks import (
    calling_trainer,
    holds_whole_steps,
    is_adapter_wrapper,
    runs_several_passes,
    step_methods,
    suits_trainers,
    trained_module,
    wraps_a_module,
)
from autoremat.plan.footprint import Footprint
from autoremat.plan.plan import Plan
from autoremat.planning.headroom import Headroom
from autoremat.planning.options import Options
from autoremat.run.card import Card
from autoremat.run.forward import Forward, Gate, runs_as_written, site_of
from autoremat.run.ledger import Ledgers
from autoremat.run.runner import Runner
from autoremat.run.session import Session
from autoremat.solve.manual import Manual
from autoremat.support.undo import undoing

_ATTRIBUTE = "_autoremat"
_BACKBONE_SHARE = 0.25  # of the model's modules: each tower of a dual encoder has more


class Attachment:
    """All that one call of `optimize` has added to its `owner`.

    A copy or a pickle keeps only the owner and the options, and plans again at its first step.
    """

    _card: Card | None = None

    _first_headroom: Headroom | None = None

    def __init__(self, owner: Any, options: Options) -> None:
        self.owner, self.options = owner, options
        self.ledgers = Ledgers()
        self.sites = [Site(self, method) for method in step_methods(owner)]
        self.sites += [TrainerLookout(self, "train")] if suits_trainers(owner) else []
        self.latest = self.sites[0]
        """The site of the latest training call."""
        self._parts: weakref.WeakSet[Part] = weakref.WeakSet()  # a dropped submodule is freed

    @classmethod
    def of(cls, owner: object) -> Attachment | None:
        """What `optimize` attached to this very object."""
        if isinstance(owner, Forward):
            return owner.site.attachment
        return getattr(owner, "__dict__", {}).get(_ATTRIBUTE)

    def attach(self) -> None:
        for site in self.sites:
            site.open()
            site.cover()
        vars(self.owner)[_ATTRIBUTE] = self
        self._open_parts(self._find_parts())
        _watch_for_adapters()

    def detach(self) -> None:
        for site in (*self.sites, *self._parts):
            site.close()
        self._parts.clear()
        if self._card is not None:
            self._card.close()
        del vars(self.owner)[_ATTRIBUTE]

    def card(self, examples: Any) -> Card:
        """What keeps a total budget for all the sites."""
        self._card = self._card or Card(self.owner, self.options.budget, examples)
        return self._card

    def for_whole_step(self, headroom: Headroom) -> Headroom:
        """A call's headroom, counted from the first of the passes that await backward."""
        ledger = self.ledgers.current()
        if (first := self._first_headroom) is None or not ledger.is_waiting:
            self._first_headroom = headroom
            return headroom
        held_bytes = ledger.held_bytes()
        if headroom.aim_bytes + held_bytes >= first.aim_bytes:
            return first
        utmost_bytes = min(first.utmost_bytes, headroom.utmost_bytes + held_bytes)
        aim_bytes = min(utmost_bytes, headroom.aim_bytes + held_bytes)
        return replace(headroom, aim_bytes=aim_bytes, utmost_bytes=utmost_bytes)

    def sessions(self) -> list[Session]:
        return [site.runner.session for site in (*self.sites, *self._parts) if site.has_runner]

    def add_part(self, owner: object, is_backbone: bool) -> None:
        self._parts.add(part := Part(self, owner, is_backbone))
        part.open()
        if is_backbone:  # so that calling its `forward` directly is planned too
            part.cover()

    def _find_parts(self) -> list[tuple[nn.Module, bool]]:
        """Each submodule, and whether it is large enough for a backbone."""
        if (root := trained_module(self.owner)) is None:
            return []
        least = _BACKBONE_SHARE * _module_count(root)
        found = dict.fromkeys(x for x in _composites(root, self) if x is not self.owner)
        return [(module, _module_count(module) >= least) for module in found]

    def _open_parts(self, parts: list[tuple[nn.Module, bool]]) -> None:
        for module, is_backbone in parts:
            self.add_part(module, is_backbone)

    def __getstate__(self) -> Any:
        attached = Attachment.of(self.owner) is self
        return self.owner, self.options, self.sites, self._find_parts() if attached else None

    def __setstate__(self, state: Any) -> None:
        """The owner has no attributes yet. It will get its `Forward`s, but no `Gate`."""
        self.owner, self.options, self.sites, parts = state
        self.latest, self._parts, self.ledgers = self.sites[0], weakref.WeakSet(), Ledgers()
        if parts is not None:
            if isinstance(self.owner, nn.Module):
                vars(self.owner)[_modules.CALL_OVERRIDE] = Gate(self.sites[0], None)
            self._open_parts(parts)


class _RunningMethod(threading.local):
    """The function that a site's call runs in this thread, and whether it takes `self`."""

    def __init__(self) -> None:
        self.method: Any = None


class Site:
    """A method whose calls are planned steps, whatever has been put in its place."""

    def __init__(self, attachment: Attachment, method: str | None) -> None:
        self.attachment = attachment
        self.method = method
        """None where the owner is a function."""
        self.footprint: Footprint | None = None
        """Under a total budget, what the device held at the latest training call."""
        self._is_open = True
        self._runner: Runner | None = None
        self._running = _RunningMethod()

    def __reduce__(self) -> Any:
        state = {"attachment": self.attachment, "method": self.method}
        return type(self), (None, None), state

    @property
    def owner(self) -> Any:
        return self.attachment.owner

    @property
    def options(self) -> Options:
        return self.attachment.options

    @property
    def travels_with_copies(self) -> bool:
        return self._is_open

    @property
    def has_runner(self) -> bool:
        return self._runner is not None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            self._runner = self._new_runner()
            self._runner.session.ledgers = self.attachment.ledgers
        return self._runner

    def class_method(self) -> Callable[..., Any]:
        owner = self.owner
        if self.method is None:
            return owner
        method = getattr(type(owner), self.method)
        if torch.compiler.is_dynamo_compiling() and isinstance(method, types.FunctionType):
            return functools.partial(method, owner)  # torch 2.11 cannot trace `__get__`
        return method.__get__(owner)

    def plans_this_call(self) -> bool:
        if runs_as_written() or not self._is_open:
            return False
        return not holds_whole_steps(self.owner, self.method)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.attachment.latest = self
        call = functools.partial(self._with, forward, self.runner.run)
        return self.within_total(call, args, kwargs, torch.is_grad_enabled())

    def plan(self, args: Any, kwargs: Any) -> Plan:
        """Plan a call of the method as it is now, and run nothing."""
        forward = self.owner if self.method is None else getattr(self.owner, self.method)
        while isinstance(forward, Forward):
            forward = forward.__wrapped__
        self.attachment.latest = self
        return self._with(forward, self.runner.plan, args, kwargs)

    def within_total(self, call: Callable[..., Any], args: Any, kwargs: Any, training: bool) -> Any:
        """`call(args, kwargs)`, in what a total budget leaves now. Other budgets need nothing."""
        if not self.attachment.options.budget.is_total:
            return call(args, kwargs)
        session, examples = self.runner.session, (args, kwargs)
        headroom = self.attachment.card(examples).headroom(examples, session.latest, training)
        if training:
            headroom = self.attachment.for_whole_step(headroom)
            self.footprint = headroom.footprint
        # A training pass may await its backward pass while a call without gradients runs.
        later = headroom if training else session.planner.headroom or headroom
        with undoing(), undoing(session.planner.allow, later), accumulating(_has_gradient):
            session.planner.allow(headroom)
            return call(args, kwargs)

    def open(self) -> None:
        """Have the module's calls come here, and no longer to another model's site."""
        self._is_open, owner = True, self.owner
        if self.method == "forward":
            if (earlier := site_of(owner)) is not None:
                earlier.close()
            gate = Gate(self, vars(owner).get(_modules.CALL_OVERRIDE))
            vars(owner)[_modules.CALL_OVERRIDE] = gate

    def cover(self) -> None:
        """Put a `Forward` on top of whatever the owner now has for the method."""
        assert self.method is not None
        own = vars(self.owner).get(self.method)
        if not self._stands_in(own):
            is_plain = own is None or own == self.class_method()
            vars(self.owner)[self.method] = Forward(self, None if is_plain else own)

    def close(self) -> None:
        """A `Forward` that another library has wrapped stays, and passes its calls through."""
        assert self.method is not None
        self._is_open, attributes = False, vars(self.owner)
        for name in self.method, _modules.CALL_OVERRIDE:
            while self._stands_in(own := attributes.get(name)):
                attributes[name] = own.replaced
                if attributes[name] is None:
                    del attributes[name]

    def _stands_in(self, own: object) -> bool:
        return isinstance(own, Forward | Gate) and own.site is self

    def _with(self, forward: Any, action: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        """`action(args, kwargs)`, during which the runner calls `forward`.

        Some wrappers are made anew for each step. One runner serves them all, and Dynamo's guards
        tell whether they differ. None is kept afterwards, as it may hold tensors.
        """
        is_method = isinstance(forward, types.MethodType) and forward.__self__ is self.owner
        outer = self._running.method
        self._running.method = forward.__func__ if is_method else forward, is_method
        try:
            return action(args, kwargs)
        finally:
            self._running.method = outer

    def _new_runner(self) -> Runner:
        owner, running = self.owner, self._running
        if self.method is None:
            return Runner(owner, owner, self.options)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            forward, takes_self = running.method
            return forward(self, *args, **kwargs) if takes_self else forward(*args, **kwargs)

        model = owner if isinstance(owner, nn.Module) else self.class_method()
        return Runner(model, types.MethodType(call, owner), self.options)


class TrainerLookout(Site):
    """A model's `train`, which plans nothing. A trainer calls it just before each loss.

    The passes behind one loss have to share the budget. So where a trainer runs several, its whole
    `compute_loss` becomes a part of the attachment, from the first step on.
    """

    def plans_this_call(self) -> bool:
        if super().plans_this_call() and runs_several_passes(trainer := calling_trainer()):
            site = site_of(trained_module(trainer))
            is_covered = isinstance(vars(trainer).get("compute_loss"), Forward)
            if site is not None and site.attachment is self.attachment and not is_covered:
                self.attachment.add_part(trainer, is_backbone=True)
        return False


class Part(Site):
    """A method of a submodule, a wrapper or a trainer, for the calls that no other plan covers."""

    travels_with_copies = False

    def __init__(self, attachment: Attachment, owner: object, is_backbone: bool) -> None:
        super().__init__(attachment, step_methods(owner)[0])
        self._owner, self._is_backbone = weakref.ref(owner), is_backbone

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def options(self) -> Options:
        options = self.attachment.options
        return replace(options, budget=self._budget(), saved=None, manual=self._manual())

    def plans_this_call(self) -> bool:
        """A checkpoint's recomputation has to run the way that its forward pass did."""
        return (
            (self._is_backbone or torch.is_grad_enabled())
            and super().plans_this_call()
            and (self.has_runner or _torch.graph_task_id() == -1)
        )

    def _budget(self) -> Budget:
        """A share is meant of the whole step. A projection head may have nothing to give up, so it
        takes the bytes that the share has become, or until there are any, the least that it can."""
        attachment, budget = self.attachment, self.attachment.options.budget
        if budget.kind != "share":
            return budget
        settled = (session.planner.whole_bytes or 0 for session in attachment.sessions())
        attachment.ledgers.current().share.keep(settled_bytes := max(settled, default=0))
        return budget if self._is_backbone or settled_bytes else parse_budget("min")

    def _manual(self) -> Manual | None:
        """`keep=` and `recompute=`, with names that start at this submodule."""
        manual, root = self.attachment.options.manual, trained_module(self.attachment.owner)
        if not manual or root is None or (own := trained_module(self.owner)) is None:
            return None
        given = {module: name for name, module in root.named_modules()}
        names = {name: given.get(module, "") for name, module in own.named_modules() if name}
        keep, recompute = (
            [glob.escape(name) for name, in_model in names.items() if covers(in_model)]
            for covers in (manual.keeps, manual.recomputes)
        )
        return Manual(keep, recompute)


@functools.cache
def _watch_for_adapters() -> None:
    register_module_module_registration_hook(_follow_into_adapter)


def _follow_into_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT calls the model's `forward` directly, and trainers then replace either of the two."""
    if not is_adapter_wrapper(parent) or site_of(parent) or not (site := site_of(child)):
        return
    if child is site.attachment.owner or is_adapter_wrapper(child):
        site.attachment.add_part(parent, is_backbone=True)


def _composites(module: nn.Module, own: Attachment) -> Iterator[nn.Module]:
    """The modules in which there is something to plan: those with submodules and a `forward`.

    Any that were optimized themselves are left to their own budgets.
    """
    if Attachment.of(module) not in (None, own) or isinstance(module, torch.jit.ScriptModule):
        return
    children = list(module.children())
    if children and type(module).forward is not nn.Module.forward and not wraps_a_module(module):
        yield module
    for child in children:
        yield from _composites(child, own)


def _has_gradient(leaf: torch.Tensor) -> bool:
    return leaf.is_leaf and leaf.grad is not None


def _module_count(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
