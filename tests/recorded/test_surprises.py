"""The budget holds, or an error says why not, when a backward pass is not what the plan assumed."""

import functools

import numpy as np
import pytest
import torch
from recorded.stepping import gradients, peak, share_of_eager
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

import autoremat
from autoremat.compat.gradient_hooks import frees_gradient

pytestmark = pytest.mark.usefixtures("recorded")

ROWS, WIDTH = 1024, 32
ROW_BYTES = ROWS * WIDTH * 4


class Net(nn.ModuleList):
    def __init__(self, activation=torch.tanh, end=lambda x: x.square().mean(), depth=12):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.activation, self.end = activation, end

    def forward(self, x):
        for layer in self:
            x = self.activation(layer(x))
        return self.end(x)


def rows(count=ROWS):
    return torch.randn(count, WIDTH)


def sine(copies, calls=None):
    """Its backward holds so many copies of its gradient."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            if calls is not None:
                calls.append(None)
            return (grad * ctx.saved_tensors[0].cos()).repeat(copies, 1, 1).amax(0)

    return Sine.apply


@pytest.mark.parametrize("budget", ["min", "80%", 24 * ROW_BYTES])
def test_a_heavy_custom_backward_keeps_the_budget_from_the_first_step(budget):
    calls = []
    model = Net(sine(16, calls))
    assert share_of_eager(model, budget, rows()) < 0.85
    assert len(calls) == 4 * len(model)
    for count in (ROWS // 2, ROWS + 50, ROWS + 50):
        assert peak(model, rows(count)) <= autoremat.get_plan(model).budget_bytes


def test_new_sizes_with_a_custom_backward_are_not_surveyed_each_time(monkeypatch):
    model = autoremat.optimize(Net(sine(4)), "70%")
    for step, count in enumerate((1000, 900, 800, 950, 700, 1000)):
        if step == 2:
            monkeypatch.setattr("autoremat.run.recorded.survey.Survey.run", None)
        assert peak(model, rows(count)) <= autoremat.get_plan(model).budget_bytes


def test_a_custom_backward_that_cannot_fit_is_stopped_and_then_refused():
    model, x = autoremat.optimize(Net(sine(16)), 12 * ROW_BYTES), rows()

    def stopped(model):
        with pytest.raises(autoremat.BudgetError, match="custom backward `SineBackward`"):
            model(x).backward()

    assert peak(model, step=stopped) <= 12 * ROW_BYTES
    with pytest.raises(autoremat.BudgetError) as caught:
        model(x)
    assert caught.value.minimum_bytes > 16 * ROW_BYTES


def test_a_guess_refuses_no_budget():
    class Frugal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.repeat(8, 1).sum()

        @staticmethod
        def backward(ctx, grad):
            return (8 * grad).expand(ROWS, WIDTH)

    assert share_of_eager(Net(end=Frugal.apply), lambda eager_bytes: eager_bytes, rows()) <= 1


def with_wide_output(x):
    wide = x.repeat(1, 8)
    return wide.log_softmax(-1)[:, 0].mean(), wide


def test_a_budget_that_eager_meets_by_dropping_an_output_is_accepted_until_it_is_kept():
    def step(model, x):
        model(x)[0].backward()

    model, x = Net(end=with_wide_output, depth=1), rows()
    assert share_of_eager(model, lambda eager_bytes: eager_bytes + 1024, x, step=step) < 1.01
    loss, _kept = model(x)
    with pytest.raises(autoremat.BudgetError):
        loss.backward()


@pytest.mark.parametrize("direct", [False, True])
def test_a_gradient_into_an_unexpected_output_is_planned_for(direct):
    """A hidden state's gradient waits through most of the backward pass."""
    early = []

    def activation(x):
        if not early:
            early.append(x.repeat(1, 4))
            return early[0].tanh()[:, :WIDTH].clone()
        return x.tanh()

    def step(model, x):
        loss, hidden = model(x)
        if direct:
            torch.autograd.backward([loss, hidden], [None, torch.ones_like(hidden)])
        else:
            (loss + (hidden.sum() * 2)).backward()

    model = Net(activation, lambda x: (x.square().mean(), early.pop()), depth=24)
    assert share_of_eager(model, "75%", rows(), step=step) < 0.76
    assert sum(op.name == "incoming gradient" for op in autoremat.get_plan(model).problem.ops) == 2


@pytest.mark.parametrize("budget", ["min", "75%"])
def test_a_backward_pass_split_by_a_pipeline_schedule(budget):
    def step(model, x):
        x = x.detach().requires_grad_()
        _, groups = stage_backward_input([model(x)], None, [x], model.parameters())
        stage_backward_weight(model.parameters(), groups)

    assert share_of_eager(Net(), budget, rows(), step=step) < 0.8


@pytest.mark.cpu
def test_compiled_autograd_keeps_the_budget():
    def step(model, x):
        loss = model(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    assert share_of_eager(Net(depth=8), "min", rows(), step=step, steps=2) < 0.6


def descend(weight, rate=0.0):
    weight.data.sub_(weight.grad, alpha=rate)
    weight.grad = None


def test_gradients_that_a_hook_frees_are_not_counted():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(16)))
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(descend)

    def step(model, x):
        model(x).sum().backward()

    assert share_of_eager(model, "min", torch.randn(128, 256), step=step) < 0.3
    plan = autoremat.get_plan(model)
    assert plan.budget_bytes < plan.trainable_bytes / 3


def test_what_a_hook_does_overrides_what_its_code_suggests():
    def seldom(weight, now=False):
        if now:
            weight.grad = None

    def unusual(weight):
        setattr(weight, "grad", None)  # noqa: B010

    def clip(weight):
        weight.grad = weight.grad.clamp(None, 1)

    model = Net(depth=4)
    weights = [layer.weight for layer in model]
    hooks = functools.partial(descend, rate=0.1), seldom, unusual, clip
    for weight, hook in zip(weights, hooks, strict=True):
        weight.register_post_accumulate_grad_hook(hook)
    assert list(map(frees_gradient, weights)) == [True, True, False, False]
    autoremat.optimize(model, "min")(rows()).backward()
    assert list(map(frees_gradient, weights)) == [True, False, True, False]


@pytest.mark.parametrize("edited", ["weight", "input"])
def test_an_edit_that_no_version_counter_shows_is_an_error(edited):
    array, model = np.ones((ROWS, WIDTH), np.float32), autoremat.optimize(Net(), "min")
    loss = model(torch.from_numpy(array))
    if edited == "weight":
        model[1].weight.data[3, 5] += 1
    else:
        array[7] = 0
    with pytest.raises(RuntimeError, match="change it only after the backward pass"):
        loss.backward()


def test_such_an_edit_is_as_in_eager_if_nothing_is_recomputed():
    found = []
    for optimize in (lambda model, _: model, autoremat.optimize):
        torch.manual_seed(0)
        loss = optimize(model := Net(), "1GiB")(rows())
        model[1].weight.data.mul_(2)
        loss.backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_recomputation_inside_a_write_through_a_view():
    """Autograd copies the whole base's gradient before the node opens what it saved."""

    def activation(x):
        y = x.repeat(1, 4).sin().cos()
        y[:, :WIDTH].tanh_()
        return y.view(-1, 4, WIDTH).mean(1)

    assert share_of_eager(Net(activation), "min", rows()) < 0.3


class Attention(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=True) for _ in range(3))
        )

    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.mark.cpu
def test_workspace_follows_the_sequence_length_and_the_thread_count():
    model = autoremat.optimize(Attention(), 7 << 20)
    for threads, *shape in (1, 128, 16), (1, 64, 32), (1, 2, 1024), (3, 2, 1024):
        torch.set_num_threads(threads)
        assert peak(model, torch.randn(*shape, WIDTH)) <= 7 << 20


def test_min_after_a_short_batch_is_as_low_as_without_it():
    def model():
        return autoremat.optimize(nn.Sequential(nn.Embedding(8192, WIDTH), Net(depth=24)), "min")

    short, long, warmed = torch.randint(8192, (300,)), torch.randint(8192, (1100,)), model()
    peak(warmed, short)
    assert peak(warmed, long) <= 1.02 * peak(model(), long)
