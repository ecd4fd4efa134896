"""Steps that run under the recorder keep to the budget, whatever changes between them."""

import copy
import gc
import random

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.cost import costs
from autoremat.peak import measure_peak_bytes
from autoremat.run.recorded.keep_policy import KeepPolicy

pytestmark = pytest.mark.usefixtures("recorded")

WIDTH = 32
calls = {"wave": 0, "failing": False}


@torch.library.custom_op("recorded_tests::wave", mutates_args=())
def wave(x: torch.Tensor) -> torch.Tensor:
    """Opaque, with no shape rule, like an operator from a C++ extension."""
    calls["wave"] += 1
    if calls["failing"]:
        raise FloatingPointError("the kernel failed")
    return x.sin()


wave.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Wave(nn.Module):
    def forward(self, x):
        return wave(x)


class Net(nn.Module):
    def __init__(self, activation=nn.GELU, run=lambda block, x: block(x), depth=8):
        super().__init__()
        self.run = run
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), activation(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + self.run(block, x)
        return x.square().mean()


def peak(model, x):
    model.zero_grad()
    return measure_peak_bytes(lambda: model(x).backward())


def pair(model, budget):
    return model, autoremat.optimize(copy.deepcopy(model), budget)


def assert_same_gradients(eager, planned):
    for ours, theirs in zip(planned.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)


@pytest.mark.parametrize("budget", ["75%", "50%", "min"])
def test_first_and_later_steps_are_as_predicted(budget):
    (eager, planned), x = pair(Net(), budget), torch.randn(2048, WIDTH)
    eager_bytes = peak(eager, x)
    for _ in range(3):
        measured, plan = peak(planned, x), autoremat.get_plan(planned)
        assert measured <= plan.budget_bytes <= 0.76 * eager_bytes
        assert_same_gradients(eager, planned)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.02)
    assert plan.baseline_peak_bytes == pytest.approx(eager_bytes, rel=0.02)
    assert "the test says so" in plan.summary()


def test_twenty_lengths_hold_the_budget_without_solving_for_each(monkeypatch):
    eager, planned = pair(Net(), "50%")
    for count, rows in enumerate([2048, 900, *random.Random(0).sample(range(512, 3000), 18)]):
        if count == 2:
            monkeypatch.setattr("autoremat.run.recorded.survey.Survey.run", None)
            monkeypatch.setattr("autoremat.solve.Solver.solve", None)
        x = torch.randn(rows, WIDTH)
        assert peak(planned, x) <= autoremat.get_plan(planned).budget_bytes
        eager.zero_grad()
        eager(x).backward()
        assert_same_gradients(eager, planned)


def test_a_larger_step_makes_room_for_a_scalar_on_a_large_storage():
    """A mean loss returns the storage of its elementwise result, which no shape rule tells."""

    class Scored(nn.Sequential):
        def forward(self, x):
            scores = super().forward(x).sigmoid().sigmoid()
            return nn.functional.binary_cross_entropy(scores, x)

    model = Scored(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(12)))
    budget_bytes = int(12.75 * 2048 * WIDTH * 4)
    autoremat.optimize(model, budget_bytes)
    for rows in (1024, 2048):
        assert peak(model, torch.rand(rows, WIDTH)) <= budget_bytes


def test_a_size_close_to_the_first_needs_no_solver(monkeypatch):
    model = autoremat.optimize(Net(), "50%")
    peak(model, torch.randn(2048, WIDTH))
    monkeypatch.setattr("autoremat.planning.planner.Planner.ladder", None)
    assert peak(model, torch.randn(1900, WIDTH)) <= autoremat.get_plan(model).budget_bytes


def test_a_pass_that_has_dropped_one_value_makes_only_that_again(monkeypatch):
    model, x = autoremat.optimize(Net(depth=16), "60%"), torch.randn(2048, WIDTH)
    peak(model, x)
    keeps, dropped, counts = KeepPolicy.keeps, [], []

    def all_but_the_first(policy, slot):
        return keeps(policy, slot) and (bool(dropped) or bool(dropped.append(slot)))

    def step():
        before = autoremat.get_stats(model).ops_recomputed
        loss = model(x)
        counts.append(autoremat.get_stats(model).ops_recomputed - before)
        loss.backward()

    monkeypatch.setattr(KeepPolicy, "keeps", all_but_the_first)
    model.zero_grad()
    assert measure_peak_bytes(step) <= autoremat.get_plan(model).budget_bytes
    assert 0 < counts[0] <= 8


class Transcriber(Net):
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        scores, lengths = x.view(-1, 4, WIDTH).log_softmax(-1), torch.full((4,), len(x) // 4)
        labels = torch.arange(1, 33).view(4, 8) % (WIDTH - 1) + 1
        return nn.functional.ctc_loss(scores, labels, lengths, torch.full((4,), 8))


def test_a_step_that_just_fits_does_so_when_the_tape_is_left_off():
    """`ctc_loss` saves its lengths as tensors only under a dispatch mode."""
    model, x = Transcriber(), torch.randn(2048, WIDTH)
    autoremat.optimize(model, budget := int(1.03 * peak(model, x)))
    assert max(peak(model, x) for _ in range(6)) <= budget
    assert autoremat.get_stats(model).ops_recomputed < 100


def test_a_slight_kernel_is_not_measured_at_each_size_that_the_data_gives(monkeypatch):
    count, measured, measure = 1000, [], costs.measure

    def run(block, x):
        return block(x) + torch.randperm(count).unique().sum() * 0

    def spy(operands, *args):
        measured.append(operands.kernel.func)
        return measure(operands, *args)

    model = autoremat.optimize(Net(run=run, depth=4), "60%")
    monkeypatch.setattr(costs, "measure", spy)
    peak(model, torch.randn(2048, WIDTH))
    for count, is_measured in [(2100, True), (1100, False), (2500, False), (900, True)]:
        measured.clear()
        x = torch.randn(2048 - count // 10, WIDTH)
        assert peak(model, x) <= autoremat.get_plan(model).budget_bytes
        assert (torch.ops.aten._unique2.default in measured) == is_measured


def test_the_collector_promotes_nothing_while_the_tape_is_on():
    seen, before = [], gc.get_threshold()
    model = Net(run=lambda block, x: seen.append(gc.get_threshold()) or block(x), depth=1)
    autoremat.optimize(model, "min")(torch.randn(8, WIDTH)).backward()
    assert (seen[0][0], gc.get_threshold()) == (before[0], before)
    assert seen[0][1] > 1000 * before[1]


@pytest.mark.parametrize("budget", ["45%", "min"])
def test_skipped_layers_hold_the_budget(budget):
    """A pass that began like one known step and ended like another held what both keep."""
    skipped = set()
    model = Net(run=lambda block, x: 0 if block in skipped else block(x))
    autoremat.optimize(model, budget)
    for index in (None, 6, None, 1, 6, 1, None):
        skipped = {model.blocks[index]} if index else set()
        assert peak(model, torch.randn(2048, WIDTH)) <= autoremat.get_plan(model).budget_bytes


def test_a_loose_budget_stops_recording_and_is_no_larger(monkeypatch):
    eager, planned = pair(Net(), "1GiB")
    for rows in (2048, 2048, 1000, 3000):
        x = torch.randn(rows, WIDTH)
        measured = peak(planned, x)
        if autoremat.get_stats(planned).steps > 1:
            assert measured <= peak(eager, x)
        assert autoremat.get_plan(planned).peak_bytes == pytest.approx(measured, rel=0.05)
        monkeypatch.setattr("autoremat.capture.tape.tape.Tape.__torch_dispatch__", None)


def test_a_step_that_outgrows_a_loose_budget_is_planned_from_there():
    rounds = 1

    def repeat(block, x):
        for _ in range(rounds):
            x = block(x)
        return x

    model, x = Net(run=repeat, depth=2), torch.randn(2048, WIDTH)
    budget = 4 * peak(model, x)
    autoremat.optimize(model, budget)
    for rounds in (1, 1, 1, 12, 12, 12):  # noqa: B007 (`repeat` reads it)
        assert peak(model, x) <= budget


def test_500_steps_grow_nothing():
    model = autoremat.optimize(Net(depth=2), "min")

    def footprint(steps):
        for _ in range(steps):
            model.zero_grad()
            model(torch.randn(random.randrange(200, 400, 4), WIDTH)).backward()
        gc.collect()
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return tensors, len(gc.get_objects()), psutil.Process().memory_info().rss

    random.seed(0)
    before, after = footprint(300), footprint(500)
    assert after[0] == before[0]
    assert after[1] - before[1] < 500
    assert after[2] - before[2] < 4 << 20


def test_an_opaque_operator_is_recomputed():
    (eager, planned), x = pair(Net(Wave), "50%"), torch.randn(2048, WIDTH)
    eager_bytes = peak(eager, x)
    peak(planned, x)
    calls["wave"] = 0
    assert peak(planned, x) <= 0.51 * eager_bytes
    assert calls["wave"] > len(planned.blocks)
    assert_same_gradients(eager, planned)


def test_an_error_in_a_recomputation_names_the_place(monkeypatch):
    (eager, planned), x = pair(Net(Wave), "min"), torch.randn(2048, WIDTH)
    loss = planned(x)
    with monkeypatch.context() as patch, pytest.raises(FloatingPointError) as caught:
        patch.setitem(calls, "failing", True)
        loss.backward()
    line = Wave.forward.__code__.co_firstlineno + 1
    assert caught.match(rf"in `blocks\.\d\.1`, from .*test_recorded\.py:{line}")
    peak(eager, x), peak(planned, x)
    assert_same_gradients(eager, planned)


def test_memory_that_numpy_writes_is_kept_and_reported():
    class Clip(nn.Module):
        def forward(self, x):
            y = x * 1
            y.detach().numpy()[:, 0] = 0
            return y.tanh()

    (eager, planned), x = pair(Net(Clip), "min"), torch.randn(1024, WIDTH)
    peak(eager, x)
    assert peak(planned, x) <= autoremat.get_plan(planned).budget_bytes
    assert_same_gradients(eager, planned)
    assert "In `blocks.0.1`" in " ".join(autoremat.get_plan(planned).notes)


def test_a_large_unsaved_weight_edited_before_backward_is_an_error():
    model = nn.Sequential(nn.Embedding(4096, WIDTH), Net())
    loss = autoremat.optimize(model, "min")(torch.randint(4096, (4096,)))
    with torch.no_grad():
        model[0].weight.zero_()
    with pytest.raises(RuntimeError, match="change it only after the backward pass"):
        loss.backward()


@pytest.fixture(params=[False, True], ids=["hooks", "reentrant"])
def own_checkpoint(request):
    return lambda block, x: checkpoint(block, x, use_reentrant=request.param and x.requires_grad)


@pytest.mark.parametrize(("budget", "share"), [("1GiB", 1.0), ("min", 0.85)])
def test_own_checkpoints_are_the_baseline_and_are_beaten(own_checkpoint, budget, share):
    (eager, planned), x = pair(Net(run=own_checkpoint), budget), torch.randn(2048, WIDTH)
    eager_bytes = peak(eager, x)
    assert max(peak(planned, x), peak(planned, x)) <= share * eager_bytes + (16 << 10)
    assert 0.94 < autoremat.get_plan(planned).baseline_peak_bytes / eager_bytes < 1.02
    assert_same_gradients(eager, planned)


def test_own_checkpoints_around_running_statistics_stay_as_they_are(own_checkpoint):
    eager, planned = pair(Net(lambda: nn.BatchNorm1d(4 * WIDTH), own_checkpoint), "min")
    x = torch.randn(2048, WIDTH)
    peak(eager, x)
    assert peak(planned, x) <= autoremat.get_plan(planned).budget_bytes
    torch.testing.assert_close(planned.state_dict(), eager.state_dict())


class WithAuxiliaryLoss(Net):
    def forward(self, x):
        auxiliary = x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = x + block(x)
        return x, auxiliary.square().mean()


@pytest.mark.parametrize("budget", ["30%", "min"])
def test_an_output_beside_an_auxiliary_loss_is_planned_for_from_the_first_step(budget):
    eager, planned = pair(WithAuxiliaryLoss(), budget)
    x = torch.randn(2048, WIDTH)

    def step(model):
        model.zero_grad()
        return measure_peak_bytes(lambda: torch.autograd.backward(model(x), [x, None]))

    for _ in range(2):
        assert step(planned) <= autoremat.get_plan(planned).budget_bytes < 0.31 * step(eager)
        assert_same_gradients(eager, planned)


def test_planning_ahead_changes_nothing():
    model = Net(lambda: nn.Sequential(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()))
    x, state = torch.randn(1024, WIDTH), copy.deepcopy(model.state_dict())
    stream = torch.get_rng_state()
    autoremat.optimize(model, "50%", x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, stream))
    assert peak(model, x) <= autoremat.get_plan(model).budget_bytes


def test_cleared_checkpoints_free_memory_and_fail_clearly():
    model = autoremat.optimize(Net(), "50%")
    loss = model(torch.randn(1024, WIDTH))
    assert autoremat.get_stats(model).held_bytes > 0
    autoremat.clear_checkpoints(model)
    assert autoremat.get_stats(model).held_bytes == 0
    with pytest.raises(RuntimeError, match="clear_checkpoints"):
        loss.backward()


def test_a_func_transform_warns_that_the_budget_does_not_hold():
    model = autoremat.optimize(Net(depth=1), "min")
    with pytest.warns(UserWarning, match="budget does not hold"):
        torch.func.grad(model)(torch.randn(8, WIDTH))


def test_modules_named_by_hand_are_kept_and_recomputed():
    model = autoremat.optimize(Net(Wave), "1GiB", recompute="blocks.2", keep="blocks.1")
    for _ in range(3):
        peak(model, torch.randn(256, WIDTH))
    code = autoremat.get_plan(model).code
    assert "blocks.2" in code and "blocks.1" not in code
    assert autoremat.get_stats(model).regions_recomputed >= 3


def test_min_covers_the_kernels_that_are_measured_beside_the_outputs(recorded):
    layer, x, labels = nn.Linear(8, 256), torch.randn(256, 8), torch.randint(256, (256,))
    step = autoremat.optimize(
        lambda: (nn.functional.multi_margin_loss(scores := layer(x), labels), scores), "min"
    )
    assert measure_peak_bytes(lambda: step()[0].backward()) <= autoremat.get_plan(step).budget_bytes
