"""`keep=` and `recompute=`, on the traced and the recorded path."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from against_eager import assert_same, check, observe
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autoremat
from autoremat.solve.manual import Manual
from autoremat.solve.simulate import simulate

ROWS, WIDTH, DEPTH = 1024, 32, 4
HIDDEN_BYTES = ROWS * 4 * WIDTH * 4
LOOSE = "1GiB"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.self = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())  # as BERT names its attention
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        return x + self.mlp(self.self(self.norm(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 1)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x)).square().mean()


class TwoOutputs(Net):
    def forward(self, x):
        x = self.features(x)
        return self.head(x).square().mean(), x.mean()


class Listed(Net):
    def __init__(self):
        super().__init__()
        self.order = list(self.blocks)

    def features(self, x):
        for block in self.order:
            x = block(x)
        return x


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__.rstrip("_")] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH)


def recomputed(plan):
    return {plan.problem.ops[i].module for i, runs in Counter(plan.schedule).items() if runs > 1}


def held_for_backward(plan):
    """The modules whose tensors live from the forward pass into the backward pass."""
    ops = plan.problem.ops
    turn = sum(op.forward for op in ops)
    lifetimes = simulate(plan.problem, plan.schedule).lifetimes
    return {ops[first].module for _, first, last in lifetimes if first < turn <= last}


def calls_in_backward(model, x):
    loss = model(x)
    with Calls() as calls:
        loss.backward()
    return calls.counts


def test_recompute_saves_memory_under_a_loose_budget(capture, x):
    plan, peak_bytes, eager_bytes = check(Net(), LOOSE, x, recompute="blocks.*.mlp")
    assert plan.capture == ("recorded" if capture == "recorded" else "traced")
    assert peak_bytes <= eager_bytes - 2 * (DEPTH - 1) * HIDDEN_BYTES
    assert all(".mlp." in module for module in recomputed(plan))
    assert not any(".mlp." in module for module in held_for_backward(plan))


@pytest.mark.parametrize(
    "pattern", ["blocks", "blocks.*", ["blocks.[01]", " blocks.2", "blocks.3"]]
)
def test_layers_are_rebuilt_one_at_a_time(capture, x, pattern):
    """Dropping each layer's output too would rebuild all of them at once, and save nothing."""
    plan, peak_bytes, eager_bytes = check(Net(), LOOSE, x, recompute=pattern)
    assert peak_bytes < 0.45 * eager_bytes
    assert max(Counter(plan.schedule).values()) == 2


def test_an_activation_alone_is_recomputed(capture, x):
    model = autoremat.optimize(Net(), LOOSE, x, recompute="*.mlp.1")
    assert recomputed(autoremat.get_plan(model)) == {f"blocks.{i}.mlp.1" for i in range(DEPTH)}
    calls = calls_in_backward(model, x)
    assert (calls["gelu"], calls["tanh"], calls["addmm"]) == (DEPTH, 0, 0)


def test_kept_modules_never_run_again(capture, x):
    free = autoremat.optimize(Net(), "min", x, exact=True)
    kept = autoremat.optimize(Net(), "min", x, exact=True, keep="blocks.*.self")
    assert calls_in_backward(free, x)["tanh"] > 0
    calls = calls_in_backward(kept, x)
    assert calls["tanh"] == 0 < calls["gelu"]


def test_both_hold_under_a_tight_budget(capture, x):
    plan, _, _ = check(Net(), "60%", x, keep="blocks.0", recompute="blocks.3.mlp")
    assert not any(module.startswith("blocks.0") for module in recomputed(plan))
    assert not any(module.startswith("blocks.3.mlp") for module in held_for_backward(plan))


def test_a_model_with_two_outputs_obeys(x):
    model = TwoOutputs()
    planned = autoremat.optimize(copy.deepcopy(model), LOOSE, keep="head", recompute="*.mlp")

    def observed(each):
        summed = nn.Sequential(each)
        summed.register_forward_hook(lambda _module, _inputs, outputs: sum(outputs))
        return observe(summed, x)

    eager = observed(model)
    for _ in range(3):
        ours = observed(planned)
        assert_same(ours, eager)
        assert ours.peak_bytes <= eager.peak_bytes - 2 * (DEPTH - 1) * HIDDEN_BYTES
    assert autoremat.get_plan(planned).capture == "traced"


def test_the_choice_holds_as_shapes_change(capture):
    model = autoremat.optimize(Net(), "4MiB", exact=True, keep="*.self", recompute="*.mlp.1")
    for rows in (256, 512, 128, 1024, 384):
        model(torch.randn(rows, WIDTH)).backward()
        modules = recomputed(autoremat.get_plan(model))
        assert modules >= {f"blocks.{i}.mlp.1" for i in range(DEPTH)}
        assert not any(".self" in module for module in modules)


def test_kept_modules_are_not_chunked():
    x = torch.randn(16 * ROWS, WIDTH)
    plans = [autoremat.analyze(Net(), "min", x, keep=keep) for keep in (None, "*.mlp")]
    chunked = [any(op.name == "chunked loop" for op in plan.problem.ops) for plan in plans]
    assert chunked == [True, False]


def test_a_saved_plan_is_reused_only_if_it_obeys(capture, x, tmp_path):
    path = tmp_path / "plan.json"
    plan = autoremat.analyze(Net(), LOOSE, x, recompute="blocks.1.mlp")
    plan.save(path)
    assert autoremat.Plan.load(path) == plan
    assert autoremat.analyze(Net(), path, x).schedule == plan.schedule
    assert not recomputed(autoremat.analyze(Net(), path, x, keep="blocks.1"))
    assert "blocks.2.mlp.1" in recomputed(autoremat.analyze(Net(), path, x, recompute="blocks.2"))


def test_a_copy_keeps_the_choice(x):
    model = pickle.loads(pickle.dumps(autoremat.optimize(Net(), LOOSE, recompute="*.mlp.1")))
    assert calls_in_backward(model, x)["gelu"] == DEPTH


def test_modules_called_through_a_plain_list_are_found(capture, x):
    model = autoremat.optimize(Listed(), LOOSE, x, recompute="blocks.2.mlp")
    assert calls_in_backward(model, x)["gelu"] == 1


def test_a_function_goes_by_the_modules_that_it_calls(capture, x):
    net = Net()
    step = autoremat.optimize(lambda x: net(x), LOOSE, x, recompute="blocks.1.mlp")
    assert calls_in_backward(step, x)["gelu"] == 1
    with pytest.raises(ValueError, match=r"'blocks\.9' matches no module"):
        autoremat.optimize(lambda x: net(x), LOOSE, x, keep="blocks.9")


def test_keeping_too_much_is_refused(capture, x):
    with pytest.raises(autoremat.BudgetError, match="`keep=`"):
        autoremat.optimize(Net(), "50%", x, keep="blocks")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep": "haed"}, ValueError, "keep='haed' matches no module. Did you mean 'head'"),
        ({"recompute": ["head", "mlp"]}, ValueError, r"try '\*.mlp' or 'blocks.0.mlp'"),
        ({"keep": ""}, ValueError, "Names begin with 'blocks', 'head'"),
        ({"keep": "*.1.mlp", "recompute": "blocks"}, ValueError, "`blocks.1.mlp` is both"),
        ({"keep": nn.Linear}, TypeError, "keep= takes module names"),
        ({"recompute": nn.Sequential(nn.ReLU())}, TypeError, "not a ReLU"),
    ],
)
def test_bad_names_are_refused_and_change_nothing(options, error, message):
    model = Net()
    with pytest.raises(error, match=message):
        autoremat.optimize(model, LOOSE, **options)
    assert "forward" not in vars(model)


def test_a_name_covers_its_children_and_no_lookalike():
    manual = Manual(keep="blocks.1")
    assert manual == Manual(keep=["blocks.1"])
    assert manual.keeps("blocks.1.mlp.0")
    assert not any(map(manual.keeps, ["blocks.10", "blocks", "net.blocks.1", ""]))


def test_fused_kernels_do_not_repeat_a_kept_module(x):
    """Fused with the sigmoid, the GELU would be recomputed along with it."""

    class Chain(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    def layers():
        return [nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Sigmoid(), nn.Linear(WIDTH, WIDTH)]

    model = Chain(*layers(), *layers())
    plan = autoremat.analyze(model, LOOSE, x, compile=True, keep="[15]", recompute="[26]")
    assert held_for_backward(plan) >= {"1", "5"}
    assert recomputed(plan) == {"2", "6"}
