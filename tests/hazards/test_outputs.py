"""Traced steps with several differentiable outputs, of which any subset may get gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.budget import Budget
from autoremat.capture.graphs.dynamo import Tracer
from autoremat.peak import measure_peak_bytes
from autoremat.planning.options import Options
from autoremat.run.graph import TracedGraph
from autoremat.run.session import Session

WIDTH = 16


class Branching(nn.Module):
    """A residual trunk with dropout, a head with its loss, and a side head."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
            )
            for _ in range(4)
        )
        self.head, self.neck, self.side = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        states = []
        for block in self.blocks:
            x = x + block(x)
            states.append(x)
        neck = self.neck(x).tanh()
        side, logits = self.side(neck), self.head(x)
        loss = F.log_softmax(logits, -1)[:, 0].mean()
        return {"loss": loss, "logits": logits, "early": states[1], "neck": neck, "side": side}


def train(*names):
    def step(out, _):
        sum(
            out[name].sum() if name == "loss" else (out[name] * 3).mean() for name in names
        ).backward()

    return step


def retained(out, _):
    for name in "early", "logits":
        out[name].retain_grad()
    train("loss", "early")(out, _)
    return out["early"].grad, out["logits"].grad


def hook_that_scales(out, _):
    seen = []
    out.pop("early").register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    out.pop("side").register_hook(lambda _: seen.append("an unused output's hook ran"))
    out["loss"].backward()
    return seen


def gradient_of_a_hidden_state(out, _):
    (gradient,) = torch.autograd.grad(out["loss"], out["early"])
    out["early"].backward(gradient)
    return gradient


def side_branch_arrives_late(out, _):
    out["logits"].retain_grad()
    train("loss", "neck")(out, _)
    return out["logits"].grad


def weights_by_name(out, model):
    return torch.autograd.grad(out["loss"], [*model.blocks.parameters()])


def one_after_another(out, _):
    out["loss"].backward(retain_graph=True)
    train("side")(out, _)


def edited_in_place(out, _):
    out["logits"].div_(2)
    train("loss", "logits")(out, _)


USES = {
    "loss": train("loss"),
    "loss_and_side": train("loss", "side"),
    "logits_and_early": train("logits", "early"),
    "early": train("early"),
} | {
    use.__name__: use
    for use in (
        retained, hook_that_scales, gradient_of_a_hidden_state, side_branch_arrives_late,
        weights_by_name, one_after_another, edited_in_place,
    )
}  # fmt: skip


def observe(model, x, use):
    seen = []
    model.zero_grad()
    torch.manual_seed(1)
    peak_bytes = measure_peak_bytes(lambda: seen.append(use(model(x), model)), x.device)
    return (seen, [weight.grad for weight in model.parameters()], torch.rand(2)), peak_bytes


def same(ours, eager):
    if isinstance(eager, list | tuple):
        return len(ours) == len(eager) and all(map(same, ours, eager))
    return torch.equal(ours, eager) if torch.is_tensor(eager) else ours is eager


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    eager, x = Branching(), torch.randn(2048, WIDTH)
    budget = int(0.6 * observe(eager, x, USES["loss"])[1])
    return eager, autoremat.optimize(copy.deepcopy(eager), budget, exact=True), x, budget


@pytest.mark.parametrize("name", USES)
def test_any_use_of_the_outputs_is_eagers_and_in_budget(name, models):
    """The first step is a surprise to the plan, and the second is planned for."""
    eager, planned, x, budget = models
    for weight in planned.parameters():
        weight.register_hook(torch.clone)  # fails if an unused head's hook is given None
    expected, _ = observe(eager, x, USES[name])
    for _ in range(2):
        seen, peak_bytes = observe(planned, x, USES[name])
        assert same(seen, expected)
        assert peak_bytes <= budget + x.nbytes  # the caller's own product is outside the budget
    assert autoremat.get_plan(planned).capture == "traced"


def test_a_penalty_on_the_gradient_of_a_hidden_state(models):
    def penalized(out, _):
        loss = out["loss"] + out["early"].square().mean()
        (gradient,) = torch.autograd.grad(loss, out["early"], create_graph=True)
        (loss + 1e4 * gradient.square().sum()).backward()
        return gradient.detach()

    eager, _, x, _ = models
    planned = autoremat.optimize(copy.deepcopy(eager), "90%", exact=True)
    torch.testing.assert_close(observe(planned, x, penalized)[0], observe(eager, x, penalized)[0])


def test_separate_towers_take_turns():
    """As a GAN's two losses do, with an update in between and no retained graph."""

    class Towers(nn.ModuleList):
        def forward(self, x):
            return [tower(x).square().mean() for tower in self]

    eager = Towers(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))
    planned, x = autoremat.optimize(copy.deepcopy(eager), "min"), torch.randn(64, 8)
    for model in eager, planned:
        for _ in range(2):
            for tower, loss in zip(model, model(x), strict=True):
                loss.backward()
                torch.optim.SGD(tower.parameters(), 0.1).step()
    assert same([*planned.parameters()], [*eager.parameters()])
    assert autoremat.get_plan(planned).capture == "traced"


def graph_of(model, x, budget, **options):
    """A `TracedGraph` that is built after Dynamo has returned, and its inputs."""
    options = Options(Budget("bytes", budget), **options)
    module, inputs = Tracer(model.forward).trace(lambda m, _: m, lambda *found: found, (x,), {})
    return TracedGraph(module, inputs, Session(model, options.budget), options), inputs


@pytest.mark.cpu  # the CUDA allocator's margin leaves this small model no room
def test_a_pass_makes_room_after_its_forward_has_ended(models):
    eager, _, x, budget = models
    expected, _ = observe(eager, x, USES["loss"])
    graph, inputs = graph_of(eager, x, budget, exact=True)
    ballast_bytes = budget // 5

    def step():
        outputs, state = graph.start(inputs)
        with pytest.raises(autoremat.BudgetError):
            state.reserve_more(budget)
        assert state.held_bytes() > 0
        state.reserve_more(ballast_bytes)
        assert state.held_bytes() == 0
        ballast = torch.empty(ballast_bytes, dtype=torch.uint8)
        next(x for x in outputs if x.dim() == 0).backward()
        del ballast

    eager.zero_grad()
    torch.manual_seed(1)
    assert measure_peak_bytes(step, x.device) <= budget
    assert same([weight.grad for weight in eager.parameters()], expected[1])


@torch.no_grad()
def test_without_gradients_the_forward_peak_is_planned_for():
    model = nn.Sequential(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH))
    x = torch.randn(2048, WIDTH)
    eager_bytes = measure_peak_bytes(lambda: model(x), x.device)
    graph, inputs = graph_of(model, x, eager_bytes // 8)
    assert graph.baseline_peak_bytes(inputs) == pytest.approx(eager_bytes, rel=0.02)
    torch.testing.assert_close(graph.run(inputs)[0], model(x))
    assert measure_peak_bytes(lambda: graph.run(inputs), x.device) <= eager_bytes // 8


def test_a_gradient_into_an_output_whose_backward_does_not_trace(models):
    class Picking(Branching):
        def forward(self, x):
            out = super().forward(x)
            return out | {"side": out["logits"].gather(1, x.argmax(1, True), sparse_grad=True)}

    eager, (_, _, x, budget) = Picking(), models
    planned = autoremat.optimize(copy.deepcopy(eager), budget, exact=True)
    steps = ("loss", "traced"), ("loss_and_side", "traced"), ("loss_and_side", "recorded")
    for name, capture in steps:
        (expected, _), (seen, peak_bytes) = (observe(m, x, USES[name]) for m in (eager, planned))
        assert same(seen, expected)
        assert peak_bytes <= budget
        assert autoremat.get_plan(planned).capture == capture


@torch.library.custom_op("autoremat_tests::damped", mutates_args=())
def damped(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


damped.register_fake(torch.empty_like)
damped.register_autograd(lambda _, gradient: gradient * (0.5 if len(gradient) > 100 else 1.0))


@pytest.mark.parametrize("rows", [(64, 80, 90, 128), (64, 80, 128)])
def test_a_backward_pass_that_is_traced_late_and_branches_on_a_size(rows):
    """Dynamo has made its guards before a gradient first reaches the output."""

    class Damped(Branching):
        def forward(self, x):
            out = super().forward(x)
            return {"loss": out["loss"], "side": damped(out["logits"])}

    eager = Damped()
    planned = autoremat.optimize(copy.deepcopy(eager), "1GiB")
    for step, x in enumerate(torch.randn(n, WIDTH) for n in rows):
        use = USES["loss" if step < 2 else "loss_and_side"]
        assert same(observe(planned, x, use)[0], observe(eager, x, use)[0])
        assert step >= 2 or autoremat.get_plan(planned).capture == "traced"


class Viewing(Branching):
    def forward(self, x):
        out = super().forward(x)
        transposed = out["logits"].t()
        return out | {"transposed": transposed, "corner": transposed[:2].T, "first": out["neck"][0]}


def edited_through_a_view(out):
    out["corner"].mul_(3)
    return out["logits"].square().mean()


def hooked_view(out):
    out["first"].register_hook(lambda gradient: 2 * gradient)
    return out["loss"] + out["first"].sum()


@pytest.mark.parametrize(
    "loss",
    [lambda out: out["loss"] + out["transposed"][3].sum(), edited_through_a_view, hooked_view],
)
@pytest.mark.cpu
def test_views_that_are_returned_beside_their_bases(loss):
    def step(model):
        torch.manual_seed(0)
        seen.append(model(x))
        loss(seen[-1]).backward()

    eager, x, seen = Viewing(), torch.randn(512, WIDTH), []
    planned = copy.deepcopy(eager)
    budget_bytes = int(0.7 * measure_peak_bytes(lambda: step(eager)))
    autoremat.optimize(planned, budget_bytes)
    assert measure_peak_bytes(lambda: step(planned)) <= budget_bytes
    assert autoremat.get_plan(planned).capture == "traced"
    torch.testing.assert_close(seen[1], seen[0], check_stride=True)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (planned, eager)))


def test_a_returned_view_that_the_model_computes_with_sees_that_gradient():
    class Using(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            transposed = logits.t()
            return transposed.softmax(0)[0].sum(), logits, transposed

    def gradient(model):
        loss, _, transposed = model(x)
        return torch.autograd.grad(loss, transposed)

    model, x = Using(WIDTH, WIDTH), torch.randn(64, WIDTH)
    expected = gradient(model)
    torch.testing.assert_close(gradient(autoremat.optimize(model, "min")), expected)


@pytest.mark.parametrize(("split", "capture"), [(32, "traced"), (31, "recorded")])
def test_an_edit_of_one_returned_slice_reaches_another_only_where_they_overlap(split, capture):
    class Slicing(nn.Linear):
        def forward(self, x):
            rows = super().forward(x).sin()
            return rows[:32], rows[split:]

    def gradient(model):
        first, second = model(x)
        first.mul_(3)
        return torch.autograd.grad(first.sum() + second.square().sum(), model.weight)

    model, x = Slicing(WIDTH, WIDTH), torch.randn(64, WIDTH)
    expected = gradient(model)
    torch.testing.assert_close(gradient(autoremat.optimize(model, "min")), expected)
    assert autoremat.get_plan(model).capture == capture
