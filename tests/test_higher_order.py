"""Steps whose loss holds a gradient: forces, gradient penalties, PINNs and MAML."""

import copy

import pytest
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


def network(*extra):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6)]
    return nn.Sequential(nn.Linear(2, 48), *extra, *blocks, nn.Linear(48, 1)).double()


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    """The last bias gets no gradient."""
    x = x.detach().requires_grad_()
    return slope(model(x), x).square().mean()


def forces(model, x):
    x = x.detach().requires_grad_()
    energy = model(x)
    return energy.square().mean() + slope(energy, x).square().mean()


def burgers(model, x):
    x = x.detach().requires_grad_()
    first = slope(u := model(x), x)
    second = slope(first[:, 0], x)[:, 0]
    return (first[:, 1] + u[:, 0] * first[:, 0] - 0.01 * second).square().mean()


def weight_penalty(model, x):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


def observe(model, loss, x):
    model.zero_grad()
    torch.manual_seed(1)
    peak_bytes = measure_peak_bytes(lambda: loss(model, x).backward(), x.device)
    return ([p.grad for p in model.parameters()], [*model.buffers()], torch.rand(1)), peak_bytes


def points(count=2048):
    return torch.rand(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("loss", [penalty, forces, burgers, weight_penalty])
def test_a_share_bounds_the_whole_step_from_the_first(loss):
    eager, planned = network(nn.Dropout(0.1)), autoremat.optimize(network(nn.Dropout(0.1)), "70%")
    expected, eager_bytes = observe(eager, loss, points())
    for _ in range(3):
        found, peak_bytes = observe(planned, loss, points())
        torch.testing.assert_close(found, expected)
        assert peak_bytes <= autoremat.get_plan(planned).budget_bytes <= 0.72 * eager_bytes


@pytest.mark.parametrize("loss", [forces, burgers])
def test_a_step_that_differentiates_inside_is_traced_whole(loss):
    eager, model = network(), network()
    planned = autoremat.optimize(lambda x: loss(model, x), "60%")
    expected, eager_bytes = observe(eager, loss, points())
    found, peak_bytes = observe(model, lambda _, x: planned(x), points())
    torch.testing.assert_close(found, expected)
    plan = autoremat.get_plan(planned)
    assert plan.capture == "traced" or torch.__version__ < "2.14"  # for its `requires_grad_()`
    assert peak_bytes <= plan.budget_bytes <= 0.62 * eager_bytes


def test_batch_norm_a_retained_graph_and_new_sizes():
    def twice(model, x):
        (loss := forces(model, x)).backward(retain_graph=True)
        return loss

    eager = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    planned = autoremat.optimize(copy.deepcopy(eager), "min")
    for count in 64, 48, 80:
        found, expected = (observe(each, twice, points(count))[0] for each in (planned, eager))
        torch.testing.assert_close(found, expected)


def test_a_second_derivative_that_traces_only_at_a_fixed_size_is_recorded_at_others():
    def loss(model, x):
        y = model(x := x.detach().requires_grad_())
        return (slope(y, x) + slope(y.square(), x)).square().mean()

    eager, planned = (network(nn.GroupNorm(4, 48), nn.Dropout(0.1)) for _ in range(2))
    budget_bytes = int(0.7 * observe(eager, loss, points(1024))[1])
    autoremat.optimize(planned, budget_bytes)
    for count in 1024, 1000, 990, 980:
        found, peak_bytes = observe(planned, loss, points(count))
        torch.testing.assert_close(found, observe(eager, loss, points(count))[0])
        assert peak_bytes <= budget_bytes
    assert autoremat.get_plan(planned).capture == "recorded" or torch.__version__ < "2.14"


def test_min_reports_the_peak_of_the_whole_step():
    planned = autoremat.optimize(network()[:2].append(nn.Linear(48, 1).double()), "min")
    for _ in range(2):
        _, peak_bytes = observe(planned, burgers, x := points())
        assert peak_bytes <= autoremat.get_plan(planned).budget_bytes + 4 * x.nbytes  # the loss


def test_a_gradient_inside_the_step_follows_paths_outside_it():
    def energy(x, y):
        return slope((x * y).sin(), x).square().sum()

    planned, found = autoremat.optimize(energy, "min"), []
    planned(points(8).requires_grad_(), points(8).requires_grad_()).backward()
    for function in planned, energy:
        x = points(8).requires_grad_()
        found.append(torch.autograd.grad(function(x, x.exp()), x))
    torch.testing.assert_close(*found)


def test_later_steps_do_no_more_work_than_eager():
    def flops(model):
        with torch.profiler.profile(with_flops=True) as profile:
            forces(model, points(64)).backward()
        return sum(event.flops for event in profile.events() if "mm" in event.name)

    planned = autoremat.optimize(network(), "1GiB")
    forces(planned, points(64)).backward()
    forces(planned, points(64)).backward()
    assert 0 < flops(planned) <= flops(network())


def weighted(model, x):
    x = x.detach().requires_grad_()
    return slope(model(x) * x[:, :1].detach(), x).square().mean()


def plain(model, x):
    return model(x.detach().requires_grad_()).square().mean()


@pytest.mark.parametrize("other", [weighted, plain, weight_penalty])
def test_another_backward_pass_than_the_expected_one(other):
    eager, planned = network(nn.Dropout(0.1)), autoremat.optimize(network(nn.Dropout(0.1)), "1GiB")
    for loss in forces, forces, other, forces:
        found, expected = (observe(each, loss, points(64))[0] for each in (planned, eager))
        torch.testing.assert_close(found, expected)


class WithFeatures(nn.Sequential):
    def forward(self, x):
        features = self[0](x)
        return self[1](features), features


def test_a_penalty_on_the_gradient_of_an_inner_output():
    def loss(model, x):
        score, features = model(x)
        return slope(score, features)[:, 0].square().mean()

    eager, planned = (WithFeatures(network()[:2], network()[2:]) for _ in range(2))
    expected, eager_bytes = observe(eager, loss, points())
    autoremat.optimize(planned, budget_bytes := int(0.85 * eager_bytes))
    found, peak_bytes = observe(planned, loss, points())
    torch.testing.assert_close(found, expected)
    assert peak_bytes <= budget_bytes


class Hidden(nn.Module):
    """Returns a score and the hidden state behind it. Each ends in the given function."""

    def __init__(self, last):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(2, 8).double(), nn.Linear(8, 3).double()
        self.last = last

    def forward(self, x):
        hidden = self.last(self.first(x).sin() + x[:, :1])
        return self.last(self.second(hidden)), hidden


def gradients_of_the_penalty(model, x):
    outputs = model(x)
    penalty = slope(outputs[0], x).square().sum()
    found = torch.autograd.grad(penalty, outputs, create_graph=True, allow_unused=True)
    sum((each.square().sum() for each in found if each is not None), penalty).backward()
    return found


def gradient_of_a_gradient(model, x):
    score, hidden = model(x)
    inner, outer = torch.autograd.grad(score.sum(), [hidden, x], create_graph=True)
    return torch.autograd.grad(outer.square().sum(), inner)


def retained(model, x):
    score, hidden = model(x)
    penalty = slope(score[:, 0], x).square().sum()
    hidden.retain_grad()
    penalty.backward(retain_graph=True)
    penalty.backward(inputs=[score, hidden])
    return score.grad, hidden.grad


def hooks_on_dropped_outputs(model, x):
    def doubled(gradient):
        seen.append(gradient.detach().clone())
        return 2 * gradient

    def total():
        outputs = model(x)
        for output in outputs:
            output.register_hook(doubled)
        return outputs[0].sum()

    seen = []
    slope(total(), x).square().sum().backward()
    return seen


def batched(model, x):
    score, hidden = model(x)
    seeds = torch.stack([score, score.square()]).detach()
    (rows,) = torch.autograd.grad(score, x, seeds, create_graph=True, is_grads_batched=True)
    seen = []
    for output in score, hidden:
        output.register_hook(seen.append)
    rows.square().sum().backward()
    return seen


@pytest.mark.parametrize("last", [torch.tanh, torch.tanh_, torch.neg])
def test_outputs_get_their_whole_second_order_gradients(last):
    """The backward of `tanh` reads its result, so a part of the gradient goes to that directly."""
    eager, planned = Hidden(last), autoremat.optimize(Hidden(last), "1GiB")
    ways = gradients_of_the_penalty, gradient_of_a_gradient, retained, hooks_on_dropped_outputs
    for look in (*ways, batched):
        found = []
        for model in planned, eager:
            model.zero_grad()
            seen = look(model, x := points(16).requires_grad_())
            found.append((seen, x.grad, [weight.grad for weight in model.parameters()]))
        torch.testing.assert_close(*found, msg=lambda text, look=look: f"{look.__name__}: {text}")
    assert autoremat.get_plan(planned).capture == "traced"


def test_maml_holds_half():
    """The last call has no derivative, and a share must not count one for it."""

    def loss(model, x):
        weights = dict(model.named_parameters())
        for _ in range(2):
            inner = torch.func.functional_call(model, weights, x).square().mean()
            gradients = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), gradients, strict=True)}
        return torch.func.functional_call(model, weights, x).sin().mean()

    planned, x = autoremat.optimize(network()[-5:], "50%"), torch.randn(1024, 48).double()
    expected, eager_bytes = observe(network()[-5:], loss, x)
    for _ in range(2):
        found, peak_bytes = observe(planned, loss, x)
        torch.testing.assert_close(found, expected)
        assert peak_bytes <= autoremat.get_plan(planned).budget_bytes <= 0.51 * eager_bytes


def test_a_frozen_model_that_returns_forces():
    model = network().requires_grad_(False)
    planned = autoremat.optimize(lambda x: forces(model, x), "1GiB")
    torch.testing.assert_close(planned(points(8)), forces(model, points(8)))


def test_a_recorded_model_is_never_silently_over(recorded):
    planned = autoremat.optimize(network(), "5MiB")
    with pytest.raises(autoremat.BudgetError, match=r"create_graph=True.*inside a function"):
        forces(planned, points())
    assert all(weight.grad is None for weight in planned.parameters())
    with pytest.warns(UserWarning, match="create_graph=True cannot be planned"):
        forces(autoremat.optimize(network(), "min"), points(64))


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * (1 - y * x.tanh())


class PartlyConstant(Tanh):
    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        with torch.no_grad():
            constant = x.tanh()
        return gradient * (1 - y * constant)


class Custom(nn.Sequential):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 8).double(), nn.Linear(8, 1).double())
        self.function = function

    def forward(self, x):
        return self[1](self.function.apply(self[0](x)))


@pytest.mark.parametrize("function", [Tanh, PartlyConstant])
def test_a_custom_backward_is_differentiated(function):
    """Dynamo traces it with gradients off, which would drop its part of a second derivative."""
    expected, _ = observe(Custom(function), forces, points(16))
    model = Custom(function)
    step = autoremat.optimize(lambda x: forces(model, x), "1GiB")
    torch.testing.assert_close(observe(model, lambda _, x: step(x), points(16))[0], expected)
    planned = autoremat.optimize(Custom(function), "1GiB")
    if function is PartlyConstant:
        with pytest.raises(RuntimeError, match="run the step again"):
            forces(planned, points(16))
    for _ in range(2):
        torch.testing.assert_close(observe(planned, forces, points(16))[0], expected)


def test_forces_without_gradients_outside():
    def predict(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(model(x).sum(), x)[0]

    model = network()[:3]
    planned = autoremat.optimize(predict, "1GiB")
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            torch.testing.assert_close(planned(points(8)), predict(points(8)))


def test_a_critic_with_a_gradient_penalty_holds_half():
    def loss(critic, x):
        real, fake = x, x.flip(0).sin()
        mixed = (0.3 * real + 0.7 * fake).requires_grad_()
        distance = critic(fake).mean() - critic(real).mean()
        return distance + 10 * (slope(critic(mixed), mixed).norm(dim=1) - 1).square().mean()

    expected, eager_bytes = observe(network(), loss, points())
    planned = autoremat.optimize(network(), "50%")
    for _ in range(3):
        found, peak_bytes = observe(planned, loss, points())
        torch.testing.assert_close(found, expected)
        assert peak_bytes <= 0.51 * eager_bytes


def test_a_step_that_calls_backward_runs_its_hooks():
    def step(x):
        model(x).sum().backward()
        return model(x).square().mean()

    model, seen = network()[:3], []
    model[0].weight.register_post_accumulate_grad_hook(seen.append)
    planned = autoremat.optimize(step, "1GiB")
    planned(points(8))
    assert len(seen) == 1
    assert autoremat.get_plan(planned).capture == "recorded"
