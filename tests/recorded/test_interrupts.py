"""Wherever Ctrl-C lands in a recorded step, no state stays behind and the next step is right."""

import contextlib
import functools
import gc
import itertools
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.utils import checkpoint

import autoremat
from autoremat.budget import parse_budget
from autoremat.compat import _torch, intercept
from autoremat.run import recorded
from autoremat.run.recorded import Recorded
from autoremat.run.recorded.running import running_pass
from autoremat.run.session import Session

PACKAGE = Path(autoremat.__file__).parent
WATCHED = (str(PACKAGE / "run" / "recorded"), str(PACKAGE / "capture"), contextlib.__file__)
WATCHED += tuple(str(PACKAGE / name) for name in ("compat", "support"))


class Net(nn.Linear):
    def forward(self, x):
        x = nn.functional.dropout(super().forward(x).tanh_())
        with recorded.aside():
            scale = x.detach().abs().max()
        return super().forward(x * scale).tanh().square().mean()


def runner_for(model):
    runner = Recorded(Session(model, parse_budget("min")), model)
    return lambda x: runner((x,), {})


@contextlib.contextmanager
def tracing(on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        if event == "line":
            on_line((frame.f_code, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def moments(action):
    """The first and the last time that `action` reaches each line, as counts of lines."""
    lines = []
    with tracing(lines.append):
        action()
    last = {line: index for index, line in enumerate(lines)}
    first = {line: index for index, line in reversed(list(enumerate(lines)))}
    return sorted({*first.values(), *last.values()})


def interrupt(action, moment):
    """Returns the error, whose traceback keeps every frame alive, as a notebook does."""
    count = itertools.count()

    def on_line(_):
        if next(count) == moment:
            raise KeyboardInterrupt

    try:
        with tracing(on_line):
            action()
    except KeyboardInterrupt as error:
        return error


def state():
    return (
        _torch.dispatch_modes(),
        _torch.innermost_hooks(),
        dict(intercept._installed),
        getattr(*_torch.checkpoint_generator()),
        checkpoint.CheckpointFunction.apply,
        running_pass(),
        torch.is_grad_enabled(),
        torch.autograd.is_multithreading_enabled(),
        list(logging.getLogger(_torch.FAKE_TENSOR_LOG).filters),
        gc.isenabled(),
        gc.get_threshold(),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
    )


def gradient(run, model, x):
    torch.manual_seed(0)
    return torch.autograd.grad(run(x), model.weight)[0]


def test_an_interrupted_forward_pass_leaves_nothing_behind():
    model, x = Net(16, 16), torch.randn(512, 16)
    run, wanted, before = runner_for(model), gradient(model, model, x), state()
    gradient(run, model, x)
    other_thread = ThreadPoolExecutor(1)
    for moment in moments(lambda: run(x)):
        error = interrupt(lambda: run(x), moment)
        assert state() == before, error.__traceback__
        assert torch.equal(other_thread.submit(gradient, run, model, x).result(20), wanted)


def test_an_interrupted_first_step_leaves_nothing_behind():
    model, x = Net(16, 16), torch.randn(512, 16)
    wanted, before = gradient(model, model, x), state()
    runner_for(model)(x)  # fills the caches, so that the lines below are always the same
    for moment in moments(lambda: runner_for(model)(x))[::25]:
        run = runner_for(model)
        error = interrupt(functools.partial(run, x), moment)
        assert state() == before, error.__traceback__
        assert torch.equal(gradient(run, model, x), wanted)


def test_an_interrupted_backward_pass_can_be_run_again():
    model, x = Net(16, 16), torch.randn(512, 16)
    run, wanted = runner_for(model), gradient(model, model, x)

    def backward():
        return torch.autograd.grad(loss, model.weight, retain_graph=True)[0]

    other_thread, loss = ThreadPoolExecutor(1), run(x)
    for moment in moments(backward):
        torch.manual_seed(0)
        loss = run(x)
        before, stream = state(), torch.get_rng_state()
        error = interrupt(backward, moment)
        assert state() == before, error.__traceback__
        assert torch.equal(torch.get_rng_state(), stream)
        assert torch.equal(other_thread.submit(backward).result(20), wanted)
