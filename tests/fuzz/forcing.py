"""Makes autoremat take the paths that a tiny network would not lead it down by itself."""

import contextlib
import functools
import logging
from unittest import mock

import torch

import autoremat
from autoremat.planning.variants import variants
from autoremat.run import runner
from autoremat.run.programs import Programs


@contextlib.contextmanager
def small_scale():
    """Float64, thresholds low enough for tiny tensors, and timings that are the same every run."""
    with contextlib.ExitStack() as stack:
        for name, value in (
            ("autoremat.passes.grains._SMALLEST_CHUNK", 256),
            ("autoremat.passes.grains._LADDER", (8, 64)),
            ("autoremat.passes.compact._WORTHWHILE_BYTES", 64),
            ("autoremat.cost.measure._seconds", lambda *_: 1e-5),
        ):
            stack.enter_context(mock.patch(name, value))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield


def recording():
    return mock.patch("autoremat.run.runner._obstacle", lambda *_: "the fuzzer says so")


@contextlib.contextmanager
def in_segments():
    """No step traces whole. Its first call is surveyed, and later ones run in segments."""
    obstacle = runner._obstacle
    with (
        mock.patch("autoremat.run.runner._obstacle", lambda x: obstacle(x) or runner._SHARDED),
        mock.patch("autoremat.run.segments.runner.Segmenter._is_worthwhile", lambda *_: True),
        mock.patch("autoremat.run.segments.runner._raises_the_floor", lambda *_: False),
    ):
        yield


def ran_in_segments(model):
    return _is_in_segments(autoremat.get_plan(model))


def _is_in_segments(plan):
    return plan.code.startswith("# Graph 1")


@contextlib.contextmanager
def kinds_that_ran():
    """Yields the list of how each training step ran: "traced", "recorded" or "segments"."""
    kinds, run = [], runner.Runner.run

    def noting(self, args, kwargs):
        output = run(self, args, kwargs)
        if torch.is_grad_enabled() and (plan := self.session.latest):
            kinds.append("segments" if _is_in_segments(plan) else plan.capture)
        return output

    with mock.patch.object(runner.Runner, "run", noting):
        yield kinds


@contextlib.contextmanager
def logged_errors():
    """Yields the list of what autoremat logs at ERROR, which is always a fault of its own."""
    handler, errors = logging.Handler(logging.ERROR), []
    handler.emit = lambda record: errors.append(handler.format(record))
    logger = logging.getLogger("autoremat")
    logger.addHandler(handler)
    try:
        yield errors
    finally:
        logger.removeHandler(handler)


class Variants:
    """While it is `forced`, a traced step is offered only the variant numbered `chosen`.

    One trace serves them all, since each number gets plans of its own.
    """

    def __init__(self):
        self.chosen, self.count = 0, 1
        self._found = {}

    @contextlib.contextmanager
    def forced(self):
        with (
            mock.patch("autoremat.planning.choose.variants", self._only_one),
            mock.patch("autoremat.run.graph.Programs", functools.partial(_Switch, self)),
        ):
            yield

    def _only_one(self, joint, evaluate, options):
        key = joint.step, tuple(evaluate(size) for size in joint.step.size_symbols)
        if key not in self._found:
            self._found[key] = list(filter(None, variants(joint, evaluate, options)))
        steps = self._found[key]
        self.count = max(self.count, len(steps))
        yield steps[min(self.chosen, len(steps) - 1)]


class _Switch:
    def __init__(self, forcing, *args, **kwargs):
        self._forcing = forcing
        self._programs = functools.cache(lambda _: Programs(*args, **kwargs))

    def __getattr__(self, name):
        return getattr(self._programs(self._forcing.chosen), name)
