"""The public functions, and what they do with bad input."""

import copy
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from against_eager import assert_same, check, observe
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat import solve
from autoremat.run import graph


def block():
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout())


class Net(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x).square().mean()


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum()


@pytest.fixture
def x():
    return torch.randn(1024, 32)


def is_plain(model):
    return "forward" not in vars(model)


@pytest.mark.parametrize("budget", ["50%", 0.5, "1.5MiB", 1_500_000, "min", "auto"])
def test_every_form_of_budget_holds(budget, x):
    _, ours, eager = check(Net(), budget, x)
    assert ours <= (eager if budget == "auto" else 0.55 * eager)


def test_a_loose_budget_recomputes_nothing(x):
    plan, ours, eager = check(Net(), "1GiB", x)
    assert plan.extra_seconds == 0
    assert ours <= eager


class SelfCheckpointing(Net):
    def forward(self, x):
        for each in self.blocks:
            x = checkpoint(each, x, use_reentrant=False)
        return x.square().mean()


@pytest.mark.parametrize(("budget", "share"), [("1GiB", 1), ("80%", 0.8)])
def test_a_models_own_checkpoints_are_its_baseline(budget, share, x):
    model = SelfCheckpointing(12)
    for each in model.blocks:
        each[1] = nn.LayerNorm(32)
    plan, ours, eager = check(model, budget, x)
    assert plan.capture == "traced"
    assert plan.baseline_peak_bytes == pytest.approx(eager, rel=0.1)
    assert ours <= share * eager * 1.02


def test_a_frozen_weight_larger_than_the_budget_has_its_workspace_counted():
    """The CPU's convolution reorders its weight, and was left unmeasured for being so large."""
    model = nn.Sequential(nn.Conv2d(4, 512, 1), nn.Conv2d(512, 512, 3).requires_grad_(False))
    x = torch.randn(2, 4, 4, 4)
    needed_bytes = observe(autoremat.optimize(Summed(model), "min"), x).peak_bytes
    assert needed_bytes > model[1].weight.nbytes
    with pytest.raises(autoremat.BudgetError):
        autoremat.analyze(Summed(model), needed_bytes // 2, (x,))


def test_the_first_training_call_plans(x):
    model = Net()
    assert autoremat.optimize(model, "50%") is model
    with pytest.raises(ValueError, match="no plan yet"):
        autoremat.get_plan(model)
    with torch.no_grad():
        model(x)
    assert autoremat.get_stats(model).steps == 0
    for _ in range(3):
        model(x).backward()
    stats = autoremat.get_stats(model)
    assert (stats.steps, stats.plans, stats.held_bytes) == (3, 1, 0)
    assert stats.ops_recomputed >= stats.regions_recomputed > 0


def test_a_plain_function(x):
    model = Net()
    plain = copy.deepcopy(model)
    step = autoremat.optimize(lambda x: 2 * model(x), "50%", (x,))
    for function in (step, lambda x: 2 * plain(x)):
        torch.manual_seed(0)
        function(x).backward()
    assert autoremat.get_stats(step).ops_recomputed > 0
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


def test_analyze_changes_nothing(x):
    model = Net()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = autoremat.analyze(model, "50%", (x,))
    assert plan.peak_bytes <= plan.budget_bytes == plan.baseline_peak_bytes // 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert is_plain(model)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_second_optimize_replaces_the_first_and_restore_undoes_both(x):
    model = autoremat.optimize(autoremat.optimize(Net(), "min"), "1GiB", (x,))
    assert autoremat.get_plan(model).budget_bytes == 1 << 30
    assert is_plain(autoremat.restore(model))


def test_a_budget_error_tells_a_minimum_that_works(x):
    model = Net()
    with pytest.raises(autoremat.BudgetError, match=r"needs .* peaking in `") as caught:
        autoremat.optimize(model, "100kB", (x,))
    assert is_plain(model)
    check(model, caught.value.minimum_bytes, x, rounding=1e-5)


def test_a_refusal_says_when_gradients_fill_the_budget():
    with pytest.raises(autoremat.BudgetError, match=r"new gradients alone take 1\.0 MiB"):
        autoremat.optimize(torch.nn.Linear(512, 512), "50%", (torch.randn(2, 512),))


def test_a_refused_step_has_no_effects(x):
    model = autoremat.optimize(Net(), "100kB")
    with pytest.raises(autoremat.BudgetError):
        model(x)
    assert model.blocks[0][1].num_batches_tracked == 0


def test_changing_batch_sizes_are_traced_twice(x, monkeypatch):
    traces, trace_joint = [], graph.trace_joint
    monkeypatch.setattr(
        graph, "trace_joint", lambda *a, **k: traces.append(1) or trace_joint(*a, **k)
    )
    plain = Net()
    model = autoremat.optimize(copy.deepcopy(plain), "1.5MiB", exact=True)
    for rows in (1024, 700, 1100, 64, 900, 1500):
        x = torch.randn(rows, 32)
        for each in (model, plain):
            observe(each, x)
        ours = observe(model, x)
        assert_same(ours, observe(plain, x))
        assert ours.peak_bytes <= 1.5 * 2**20
    assert len(traces) == 2


@pytest.mark.parametrize("thing", [None, 3, "model", nn.Linear, {"weight": 1}])
def test_something_that_is_not_a_model(thing):
    with pytest.raises(TypeError, match=r"must be an nn\.Module or a function"):
        autoremat.optimize(thing, "50%")


def test_rejected_examples_raise_the_models_own_error():
    model = Net()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        autoremat.optimize(model, "50%", (torch.randn(4, 5),))
    assert is_plain(model)


def test_ctrl_c_during_planning_leaves_the_model_usable(x, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path))
    plain = Net()
    model = copy.deepcopy(plain)
    with monkeypatch.context() as patch:
        patch.setattr(solve.Solver, "solve", interrupt)
        with pytest.raises(KeyboardInterrupt):
            autoremat.optimize(model, "50%", (x,))
        assert is_plain(model)
        with pytest.raises(KeyboardInterrupt):
            autoremat.optimize(model, "50%", exact=True)(x)
    assert gc.isenabled()
    assert_same(observe(model, x), observe(plain, x))


def test_a_step_past_the_size_limit_is_refused(x, monkeypatch):
    monkeypatch.setattr("autoremat.solve.limits.MAX_OPS", 10)
    with pytest.raises(ValueError, match="more than 10 operators"):
        autoremat.analyze(Net(), "50%", (x,))


def test_slow_planning_logs_one_line(x, caplog, monkeypatch):
    monkeypatch.setattr("autoremat.run.session.QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "autoremat"):
        autoremat.optimize(Net(), "50%")(x)
    (line,) = caplog.messages
    assert line.startswith("planned Net")


def test_an_optimized_model_can_be_freed(x):
    model = autoremat.optimize(Net(), "50%")
    model(x).backward()
    weight = weakref.ref(model.blocks[0][0].weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None


def test_the_cache_serves_a_second_model_and_survives_damage(x, monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path))
    first, second = (autoremat.analyze(Net(), "50%", (x,)) for _ in range(2))
    assert first.solve_seconds > 0 == second.solve_seconds
    assert second.schedule == first.schedule
    for number, entry in enumerate(path for path in tmp_path.rglob("*") if path.is_file()):
        entry.write_bytes([b"", b"\xff\n{", entry.read_bytes()[:-3]][number % 3])
    assert check(Net(), "50%", x)[0].solve_seconds > 0


def test_concurrent_writers_leave_a_whole_entry(monkeypatch, tmp_path):
    from autoremat.support.cache import Cache

    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path))
    cache = Cache("test", list[int])

    def write_and_read(number):
        cache.put("key", [number] * 10_000)
        return cache.get("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(entry)) == 1 for entry in pool.map(write_and_read, range(40)))


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_batch_norm_on_a_transposed_input_traces(order):
    class Transposing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).permute(order)).tanh().square().mean()

    model = Transposing(nn.Linear(16, 16), nn.BatchNorm1d(16))
    assert autoremat.analyze(model, "min", torch.randn(16, 16, 16)).capture == "traced"
