"""Decides how each call of an optimized model runs."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from autoremat.capture.tape.inputs import tensors_in
from autoremat.capture.tape.packing import callers_hooks
from autoremat.capture.tape.sharding import is_sharded
from autoremat.compat import _torch
from autoremat.errors import Untraceable
from autoremat.plan.plan import Plan
from autoremat.planning.options import Options
from autoremat.run.deferred import (
    Deferral,
    DeferringGraph,
    DeferringRecorded,
    HeadSteps,
    Watched,
    flush,
)
from autoremat.run.evaluation import Evaluation
from autoremat.run.segments import Segmenter
from autoremat.run.session import Session
from autoremat.run.traced import Traced
from autoremat.support.undo import undoing

log = logging.getLogger(__name__)

_SHARDED = "its weights are sharded"

inside_a_step = ContextVar("inside_a_step", default=False)
"""Whether the plan of an enclosing model covers what runs now."""


class Runner:
    """Runs a step as rewritten regions if it traces whole, and records it as it runs if not."""

    def __init__(self, model: Any, forward: Callable[..., Any], options: Options) -> None:
        self.session = Session(
            model, options.budget, options.stand_in, options.saved, options.manual
        )
        self.session.planner.offloads = options.offload
        steps = HeadSteps(options)
        self._deferral = Deferral(self.session, steps)
        self._evaluation = Evaluation(self.session, forward, options, steps)
        self._segmenter = Segmenter(self.session, forward, options)
        self.recorded = DeferringRecorded(Watched(self._deferral, self._segmenter, options.exact))
        graph = functools.partial(DeferringGraph, self._deferral)
        self.traced = Traced(self.session, forward, options, graph, self.recorded.plan)

    def run(self, args: Any, kwargs: Any) -> Any:
        flush(self._deferral)
        flush(self._evaluation.deferral)
        with _inside():
            if not torch.is_grad_enabled():
                return self._evaluation.run(args, kwargs, lambda: not _obstacle(self.session))
            with self.session.claiming(tensors_in((args, kwargs))):
                output = self._either(self.traced, self.recorded, args, kwargs)
        self._evaluation.trained(args, kwargs)
        self.session.stats.steps += 1
        return output

    def plan(self, args: Any, kwargs: Any) -> Plan:
        with _inside(), torch.enable_grad():
            return self._either(self.traced.plan, self.recorded.plan, args, kwargs)

    def _either(self, traced: Any, recorded: Any, args: Any, kwargs: Any) -> Any:
        enclosure = "it runs inside a checkpoint" if _torch.innermost_hooks() else None
        if obstacle := _obstacle(self.session):
            self._segmenter.obstacle = enclosure if obstacle is _SHARDED else obstacle
            return recorded(args, kwargs, _notes(obstacle))
        self._segmenter.obstacle = enclosure
        try:
            return traced(args, kwargs)
        except Untraceable as refusal:
            log.debug("the step does not trace whole", exc_info=True)
            reason, attempted = str(refusal), refusal.__cause__ is not None
        if attempted:  # Dynamo's garbage holds every calling frame, and so this step's outputs
            gc.collect()
        result = recorded(args, kwargs, _notes(reason))  # raises what the model raises
        self.traced.give_up(reason)
        return result


def _notes(reason: str) -> tuple[str]:
    return (f"Recorded as it runs, because it does not trace whole: {reason}.",)


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    with undoing(), undoing(inside_a_step.set, inside_a_step.get()):
        inside_a_step.set(True)
        yield


def _obstacle(session: Session) -> str | None:
    """What a trace would miss, and Dynamo's guards would not notice."""
    if _torch.transforms_active():
        return "it runs inside a transform or a mode"
    if _torch.has_global_module_hooks():
        return "there are global module hooks"
    if torch.is_grad_enabled() and callers_hooks():
        return "it runs under saved-tensor hooks"
    model = session.model
    is_new = session.stats.steps == 0 and isinstance(model, nn.Module)
    if is_new and any(map(nn.parameter.is_lazy, model.parameters())):  # type: ignore[attr-defined]
        return "it has lazy modules to initialize"
    sharded = is_sharded(model) or session.planner.manual.sharded
    return _SHARDED if sharded else None
