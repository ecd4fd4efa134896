"""Calls of one model from several threads, in orders that events fix."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from hazards.harness import Stack, batch, loss_of

import autoremat
from autoremat.run.runner import Runner


def gradients(model, output):
    return torch.autograd.grad(loss_of(output), [*model.parameters()])


def test_a_call_outlasts_one_that_began_before_it(capture, monkeypatch):
    model, x = Stack(), batch()
    expected = gradients(model, model(x))
    autoremat.optimize(model, "min")
    began, ended, run, later = threading.Event(), threading.Event(), Runner.run, []

    def overlapping(runner, args, kwargs):
        if threading.current_thread() is threading.main_thread():
            later.append(pool.submit(lambda: gradients(model, model(x))))
            began.wait()
        else:
            began.set()
            ended.wait()
        return run(runner, args, kwargs)

    monkeypatch.setattr(Runner, "run", overlapping)
    with ThreadPoolExecutor(1) as pool:
        try:
            first = gradients(model, model(x))
        finally:
            ended.set()
    torch.testing.assert_close([first, later[0].result()], [expected, expected])


def test_a_step_leaves_the_waiting_pass_of_another_thread_alone(capture):
    model, x = Stack(), batch(4096)
    expected = gradients(model, model(x))
    autoremat.optimize(model, "70%")
    gradients(model, model(x))
    output = model(x)
    held_bytes = autoremat.get_stats(model).held_bytes
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: gradients(model, model(x))).result()
    assert autoremat.get_stats(model).held_bytes == held_bytes > 0
    torch.testing.assert_close([gradients(model, output), other], [expected, expected])
