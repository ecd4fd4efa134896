"""Sizes and Python numbers that change between steps are inputs of one traced graph."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes
from autoremat.run import patience
from autoremat.run.attachment import Attachment


def assert_follows_eager(model, calls, budget="1GiB", **options):
    """Each call is a tuple of arguments. Returns the planned copy of the model."""
    planned = autoremat.optimize(copy.deepcopy(model), budget, exact=True, **options)
    for args in calls:
        found = []
        for each in (planned, model):
            each.zero_grad()
            torch.manual_seed(1)
            loss = each(*args)
            loss.backward()
            found.append([loss, *(weight.grad for weight in each.parameters())])
        torch.testing.assert_close(*found, rtol=0, atol=0)
        assert autoremat.get_plan(planned).capture == "traced", autoremat.get_plan(planned).notes
    return planned


def traces(planned):
    return Attachment.of(planned).latest.runner.traced._patience._traces


class Net(nn.Linear):
    def __init__(self, loss):
        super().__init__(8, 8, dtype=torch.float64)
        self.loss = loss

    def forward(self, x, *rest):
        return self.loss(super().forward(x), *rest)


def rows(count):
    return torch.randn(count, 8, dtype=torch.float64)


def only_compares(y, other):
    assert other.shape[0] * 2 == y.shape[0]
    return y.square().mean()


SIZES = {
    "labels": (F.cross_entropy, lambda n: (rows(n), torch.randint(8, (n,)))),
    "unread tensor": (only_compares, lambda n: (rows(2 * n), rows(n))),
    "doubled": (
        lambda y, z: (torch.cat([y, y]) * z).mean(),
        lambda n: (rows(n), rows(2 * n)),
    ),
    "variance": (lambda y: y.var() + y.std(0).sum(), lambda n: (rows(n + 1),)),
    "integer": (lambda y, n: y.view(n, -1).sum(1).square().mean(), lambda n: (rows(2 * n), n)),
    "strided": (
        lambda y, z: (y * z).mean(),
        lambda n: (rows(n), torch.randn(9, n + 3, dtype=torch.float64)[1:, 2:-1].T),
    ),
}


@pytest.mark.parametrize("name", SIZES)
def test_sizes_that_depend_on_each_other(name):
    loss, arguments = SIZES[name]
    planned = assert_follows_eager(Net(loss), map(arguments, (4, 3, 8, 1, 5)))
    assert traces(planned) <= 3  # the first size, any size, and a size of one


@pytest.mark.parametrize("names", [("image", "label"), ("x", "y"), ("b", "a")])
def test_smaller_last_batch_under_any_names(names):
    """Symbols are named after the arguments, and their order decides which of two survives."""
    net, (first, second) = nn.Linear(8, 8), names

    def loss(batch):
        return F.cross_entropy(net(batch[first]), batch[second])

    planned = autoremat.optimize(loss, "1GiB")
    for size in (4, 3, 2):
        batch = {first: torch.randn(size, 8), second: torch.randint(8, (size,))}
        assert torch.equal(planned(batch), loss(batch))
        assert autoremat.get_plan(planned).capture == "traced"


NUMBERS = {
    "factor and divisor": lambda y, t: (t * y.sin() + y / t + t / (2 + y.cos()) - t).mean(),
    "alpha": lambda y, t: (y.add(y.sin(), alpha=t) * y.sub(y.cos(), alpha=t)).mean(),
    "bounds": lambda y, t: (y.clamp(-t, t) * y.clamp(min=t / 3)).mean(),
    "comparison": lambda y, t: torch.where(y > t, y, t).masked_fill(y < -t, t).square().mean(),
    "temperature": lambda y, t: (y / t).log_softmax(1)[:, 0].mean() * t * t,
    "rounding": lambda y, t: (y * (t * 0.1 * 3 + 0.7 - 0.3 - t * t)).square().mean(),
    "schedule": lambda y, t: y.square().mean() * (2 / (1 + math.exp(-10 * t)) + math.cos(t) ** 2),
    "limits": lambda y, t: y.square().mean() * min(1.0, max(abs(t - 0.3), 0.05) * 4),
    "branch": lambda y, t: y.square().mean() * (t if 2 - t * 0.1 > t + 1e-3 else 1),
    "tensor": lambda y, t: (y * torch.full_like(y, t) * torch.tensor(t, dtype=y.dtype)).mean(),
    "activations": lambda y, t: (F.leaky_relu(y, t) + F.softplus(y, t) + F.elu(y, t)).mean(),
    "exponent": lambda y, t: ((y.square() + 1) ** t).mean(),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_changing_float_is_an_input(name):
    if name == "exponent" and torch.__version__ < "2.14":
        pytest.skip("older releases fix an exponent in the trace")
    x = rows(16)
    planned = assert_follows_eager(Net(NUMBERS[name]), [(x, 0.07 * n) for n in range(1, 8)])
    assert autoremat.get_stats(planned).plans == 2


epoch = 0


class Counting(nn.Linear):
    steps, weight_of_loss = 0, 1.0

    def forward(self, x):
        self.steps += 1
        self.weight_of_loss *= 0.9
        warmup = min(1.0, self.steps / 5) * 0.99**self.steps
        return super().forward(x).square().mean() * warmup * self.weight_of_loss / (epoch + 1)


def test_counters_in_attributes_and_globals():
    def calls():
        global epoch
        for epoch in range(8):  # noqa: B007
            yield (rows(4),)

    model = Counting(8, 8, dtype=torch.float64)
    model.steps, model.weight_of_loss = 0, 1.0
    planned = assert_follows_eager(model, calls())
    assert autoremat.get_stats(planned).plans == 2
    assert (planned.steps, planned.weight_of_loss) == (8, model.weight_of_loss)


def test_changing_temperature_inside_a_chunked_head():
    head, x, labels = nn.Linear(16, 2048), torch.randn(512, 16), torch.randint(2048, (512,))

    def loss(temperature):
        return F.cross_entropy(head(x) / temperature, labels)

    planned = autoremat.optimize(loss, "25%")
    for temperature in (0.5, 0.6, 0.7, 0.8):
        ours, eager = (torch.autograd.grad(f(temperature), head.weight) for f in (planned, loss))
        torch.testing.assert_close(ours, eager)
    assert autoremat.get_stats(planned).plans == 2


@pytest.mark.parametrize(("budget", "capture"), [("25%", "traced"), ("1GiB", "recorded")])
def test_step_that_keeps_changing_is_recorded_only_if_that_fits(budget, capture, monkeypatch):
    """A dropout rate cannot be an input, and this head fits a quarter only in chunks."""
    monkeypatch.setattr(patience, "_MOST_TRACES", 2)
    head, x, labels = nn.Linear(16, 2048), torch.randn(512, 16), torch.randint(2048, (512,))
    step = autoremat.optimize(lambda p: F.cross_entropy(head(F.dropout(x, p)), labels), budget)
    for rate in (0.1, 0.2, 0.3, 0.4):
        peak_bytes = measure_peak_bytes(lambda p=rate: step(p).backward(), x.device)
        assert peak_bytes <= autoremat.get_plan(step).budget_bytes
    assert autoremat.get_plan(step).capture == capture


def test_an_unrolled_loop_is_traced_only_for_lengths_that_come_back(monkeypatch):
    monkeypatch.setattr(patience, "_WORTH_A_GRAPH", 3)
    layer = nn.Linear(16, 16)

    def loss(xs):
        h = xs[0]
        for x in xs:
            h = layer(h + x).tanh()
        return h.sum()

    step, captures = autoremat.optimize(loss, "1GiB"), ""
    for length in (2, 3, 4, 6, 5, 6, 6, 3, 6):
        step(torch.randn(length, 8, 16)).backward()
        captures += autoremat.get_plan(step).capture[0]
    assert captures == "tttrrrttt"
