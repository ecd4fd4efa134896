"""One budget covers all the forward passes of a model that await their backward pass."""

import copy

import pytest
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes

CPU, WIDTH = torch.device("cpu"), 16


def network(hidden=128, depth=3):
    inner = (nn.Sequential(nn.Linear(hidden, hidden), nn.GELU()) for _ in range(depth))
    return nn.Sequential(
        nn.Linear(WIDTH, hidden), nn.Dropout(0.1), *inner, nn.Linear(hidden, WIDTH)
    )


def rollout(model, x, calls=8):
    for _ in range(calls):
        x = x + 0.1 * model(x)
    x.square().mean().backward()


def single(model, x):
    model(x).mean().backward()


def views(model, x):
    """A short query comes first."""
    query, *passages = (model(part).mean(0) for part in (x[: len(x) // 4], x[: len(x) // 2], x))
    (torch.stack(passages) @ query).logsumexp(0).backward()


def one_by_one(model, x):
    for loss in [model(x).square().mean() for _ in range(3)]:
        loss.backward()


def peak(step, model, *args):
    model.zero_grad()
    torch.manual_seed(1)
    return measure_peak_bytes(lambda: step(model, *args), CPU)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.fixture
def x():
    return torch.randn(1024, WIDTH)


@pytest.mark.parametrize("step", [rollout, views, one_by_one])
def test_the_budget_holds_from_the_first_step(capture, step, x):
    eager = network()
    budget = int(0.45 * peak(step, eager, x))
    model = autoremat.optimize(copy.deepcopy(eager), budget, exact=True)
    for _ in range(3):
        assert peak(step, model, x) <= budget
        torch.testing.assert_close(gradients(model), gradients(eager), rtol=0, atol=0)
    plan = autoremat.get_plan(model)
    assert plan.peak_bytes <= plan.budget_bytes == budget < plan.baseline_peak_bytes
    assert "forward passes that share the budget" in plan.summary()


@pytest.mark.parametrize("step", [rollout, views])
def test_a_share_is_of_the_whole_step(capture, step, x):
    model = network()
    eager_bytes = peak(step, model, x)
    autoremat.optimize(model, "50%", exact=True)
    for _ in range(2):
        assert peak(step, model, x) <= eager_bytes / 2
        assert autoremat.get_plan(model).budget_bytes > 0.42 * eager_bytes


def test_min_is_of_the_whole_step(capture, x):
    model = network()
    eager_bytes = peak(rollout, model, x)
    autoremat.optimize(model, "min", exact=True)
    for _ in range(2):
        peak_bytes = peak(rollout, model, x)
        assert peak_bytes <= autoremat.get_plan(model).budget_bytes < 0.15 * eager_bytes


@pytest.mark.parametrize("budget", ["100%", "1GiB"])
def test_a_loose_budget_recomputes_nothing(capture, budget, x):
    model = autoremat.optimize(network(), budget)
    rollout(model, x, 4)
    rollout(model, x, 4)
    before = autoremat.get_stats(model).ops_recomputed
    rollout(model, x, 4)
    assert autoremat.get_stats(model).ops_recomputed == before


def test_a_long_rollout_makes_few_plans():
    model, x = network(depth=2), torch.randn(128, WIDTH)
    budget = peak(rollout, model, x, 120) // 3
    autoremat.optimize(model, budget, exact=True)
    for _ in range(2):
        assert peak(rollout, model, x, 120) <= budget
    assert autoremat.get_stats(model).plans < 40


def test_too_many_passes_are_refused_with_nothing_lost(capture, x):
    model = autoremat.optimize(network(), "4MiB", exact=True)
    with pytest.raises(autoremat.BudgetError, match="all the forward passes"):
        rollout(model, x, 64)
    assert gradients(model) == [None] * len(gradients(model))
    assert "does not fit" in autoremat.get_plan(model).summary()
    assert peak(rollout, model, x, 2) <= 4 << 20


def test_independent_passes_are_refused_before_they_exceed_the_budget(capture):
    def refused(model):
        with pytest.raises(autoremat.BudgetError, match="all the forward passes"):
            sum(model(torch.randn(1024, WIDTH)).square().mean() for _ in range(64))

    model = autoremat.optimize(network(), "4MiB", exact=True)
    assert peak(refused, model) <= 4 << 20
    assert gradients(model) == [None] * len(gradients(model))


@pytest.mark.parametrize("budget", ["4MiB", "75%"])
def test_logged_losses_do_not_end_the_run(capture, budget):
    model, log, budgets = autoremat.optimize(network(), budget, exact=True), [], set()
    for _ in range(6):
        log.append(model(torch.randn(1024, WIDTH)).square().mean())
        log.append(model(torch.randn(1024, WIDTH)).square().mean())
        log[-1].backward()
        budgets.add(autoremat.get_plan(model).budget_bytes)
    assert len(budgets) <= 2
    assert autoremat.get_stats(model).held_bytes <= 2 * min(budgets)


def test_a_share_keeps_its_bytes_until_they_have_no_plan(capture, x):
    eager = network()
    model = autoremat.optimize(copy.deepcopy(eager), "70%", exact=True)
    peak(single, model, x)
    first_bytes = autoremat.get_plan(model).budget_bytes
    assert peak(single, model, torch.randn(1100, WIDTH)) <= first_bytes
    assert autoremat.get_plan(model).budget_bytes == first_bytes
    longer = x.repeat(6, 1)
    peak_bytes = peak(single, model, longer)
    budget_bytes = autoremat.get_plan(model).budget_bytes
    assert peak_bytes <= budget_bytes == pytest.approx(0.7 * peak(single, eager, longer), 0.05)


def test_a_share_that_is_too_small_for_the_first_step_is_refused(capture, x):
    model = autoremat.optimize(network(), "2%", exact=True)
    with pytest.raises(autoremat.BudgetError, match="Cannot fit"):
        rollout(model, x, 2)
    assert gradients(model) == [None] * len(gradients(model))


def test_a_gradient_penalty_shares_the_budget_with_the_other_passes(x):
    def step(critic, x):
        mixed = x.clone().requires_grad_()
        loss = critic(x).mean() - critic(2 * x).mean()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        (loss + slope.square().mean()).backward()

    eager = network()
    eager_bytes = peak(step, eager, x)
    model = autoremat.optimize(copy.deepcopy(eager), "50%")
    for _ in range(3):
        assert peak(step, model, x) <= eager_bytes / 2
        torch.testing.assert_close(gradients(model), gradients(eager))


def test_passes_with_deferred_logits_share_the_budget(capture):
    def step(model, x):
        scores = (model(part).log_softmax(-1)[..., 0].mean() for part in (x, 2 * x, 3 * x))
        nn.functional.softplus(sum(scores)).backward()

    eager, x = (
        nn.Sequential(*network(), nn.Tanh(), nn.Linear(WIDTH, 1024)),
        torch.randn(2, 512, WIDTH),
    )
    budget = peak(step, eager, x) // 4
    model = autoremat.optimize(copy.deepcopy(eager), budget)
    for _ in range(2):
        assert peak(step, model, x) <= budget
        torch.testing.assert_close(gradients(model), gradients(eager))


def test_submodules_that_are_called_by_themselves_share_the_budget(x):
    def step(towers, x):
        (towers["image"](x).mean(0) @ towers["text"](x).mean(0)).backward()

    eager = nn.ModuleDict({"image": network(), "text": network()})
    budget = int(0.55 * peak(step, eager, x))
    model = autoremat.optimize(copy.deepcopy(eager), budget, exact=True)
    for _ in range(2):
        assert peak(step, model, x) <= budget
        torch.testing.assert_close(gradients(model), gradients(eager), rtol=0, atol=0)


def test_a_pass_whose_input_was_overwritten_keeps_what_it_needs(capture):
    def step(model, x):
        x = x.clone()
        for _ in range(2):
            x += model(x)
        x.mean().backward()

    eager, x = nn.Sequential(nn.Tanh(), *network()), torch.randn(2048, WIDTH)
    budget = int(0.85 * peak(step, eager, x))
    model = autoremat.optimize(copy.deepcopy(eager), budget, exact=True)
    for _ in range(2):
        assert peak(step, model, x) <= budget
        torch.testing.assert_close(gradients(model), gradients(eager), rtol=0, atol=0)
