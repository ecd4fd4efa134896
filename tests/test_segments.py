"""A step with graph breaks runs its graphs as traced steps, with eager's results, in its budget."""

import random

import pytest
import torch
from fuzz.forcing import in_segments, ran_in_segments
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.peak import measure_peak_bytes

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.silu(self.up(x)).square(), 0.1))


class Logging(nn.Module):
    """Reads a number after each block, and may skip one or take a detour that does not trace."""

    def __init__(self, classes=WIDTH):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.detour = nn.Sequential(*(nn.Tanh() for _ in range(40)))
        self.head = nn.Linear(WIDTH, classes)
        self.seen, self.skipped, self.detours = [], None, False

    def forward(self, x):
        for block in self.blocks:
            if block is not self.skipped_block():
                x = block(x)
            self.seen.append((x[0, 0].item(), random.random()))
        for layer in self.detour if self.detours else ():
            x = layer(x)
        return F.cross_entropy(self.head(x), torch.zeros(len(x), dtype=torch.long))

    def skipped_block(self):
        return None if self.skipped is None else self.blocks[self.skipped]


def train(model, steps):
    """Yields the peak and all that can be seen of each step, which is its rows and its settings."""
    for seed, (rows, settings) in enumerate(steps):
        vars(model).update(settings, seen=[])
        model.zero_grad()
        torch.manual_seed(seed)
        random.seed(seed)
        x = torch.randn(rows, WIDTH)
        peak_bytes = measure_peak_bytes(lambda: model(x).backward())  # noqa: B023
        yield peak_bytes, ([p.grad for p in model.parameters()], model.seen, torch.rand(1))


def which_ran_in_segments(model, steps, share=0.5, **options):
    """Asserts eager's results and the budget at each step."""
    eager = list(train(model, steps))
    budget_bytes = int(share * max(peak_bytes for peak_bytes, _ in eager))
    autoremat.optimize(model, budget_bytes, **options)
    ran = []
    for (peak_bytes, seen), (_, expected) in zip(train(model, steps), eager, strict=True):
        torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-4)
        assert peak_bytes <= budget_bytes
        ran.append(ran_in_segments(model))
    return ran


def test_compile_applies_to_the_graphs_between_breaks():
    model = Logging()
    ran = which_ran_in_segments(model, [(1024, {})] * 4, compile=True)
    assert ran == [False, False, True, True]
    plan = autoremat.get_plan(model)
    assert plan.capture == "recorded"
    assert "fused" in plan.code
    assert "def backward_0" in plan.code


def test_smaller_inputs_run_in_segments_and_a_larger_one_is_surveyed():
    steps = [(rows, {}) for rows in (1024, 1024, 800, 1200)]
    with in_segments():
        assert which_ran_in_segments(Logging(), steps) == [False, True, True, False]


def test_a_layer_that_the_survey_skipped_has_room():
    steps = [(1024, {"skipped": skipped}) for skipped in (2, 4, None, 0)]
    with in_segments():
        assert which_ran_in_segments(Logging(), steps, 0.7) == [False, True, True, True]


def test_the_tape_takes_over_where_a_gap_saves_more_than_was_surveyed():
    steps = [(1024, {"detours": detours}) for detours in (False, False, True, False, False)]
    with in_segments():
        assert which_ran_in_segments(Logging(), steps, 0.4) == [False, True, False, False, True]


def test_a_step_whose_gaps_hold_too_much_stays_on_the_tape():
    with in_segments(), pytest.warns(UserWarning, match="compiles nothing, because its graphs"):
        ran = which_ran_in_segments(Logging(), [(1024, {"detours": True})] * 3, 0.25, compile=True)
    assert not any(ran)


def test_the_head_is_still_deferred():
    model = Logging(classes=4096)
    with in_segments():
        assert which_ran_in_segments(model, [(1024, {})] * 4, 0.25)[-1]
    assert any("deferred" in note for note in autoremat.get_plan(model).notes)


def test_held_bytes_and_clearing_cover_the_graphs():
    model = Logging()
    with in_segments():
        assert which_ran_in_segments(model, [(1024, {})] * 2)[-1]
        loss = model(torch.randn(1024, WIDTH))
    assert autoremat.get_stats(model).held_bytes > 6 * 1024 * WIDTH * 4
    autoremat.clear_checkpoints(model)
    with pytest.raises(RuntimeError, match="clear_checkpoints"):
        loss.backward()


def test_the_plan_of_the_lowest_peak_serves_a_fresh_model(tmp_path):
    """Its first steps are recorded, so the plan's budget must cover the tape too."""
    model, x = Logging(), torch.randn(1024, WIDTH)
    with in_segments():
        autoremat.optimize(model, "min")
        for peak_bytes, _ in train(model, [(1024, {})] * 2):
            assert peak_bytes <= autoremat.get_plan(model).budget_bytes
    assert ran_in_segments(model)
    autoremat.get_plan(model).save(tmp_path / "plan.json")
    plan = autoremat.Plan.load(tmp_path / "plan.json")
    fresh = autoremat.optimize(Logging(), plan)
    assert measure_peak_bytes(lambda: fresh(x).backward()) <= plan.budget_bytes


def test_a_checkpoint_that_is_turned_on_later_keeps_its_dropout_masks():
    class Checkpointed(Block):
        def forward(self, x):
            plain = super().forward
            return checkpoint(plain, x, use_reentrant=False) if switches["on"] else plain(x)

    class Switched(Logging):
        def forward(self, x):
            switches["on"] = self.checkpoints
            return super().forward(x)

    model, switches = Switched(), {}
    model.blocks[2] = Checkpointed()
    steps = [(512, {"checkpoints": False}), *[(1024, {"checkpoints": True})] * 2]
    with in_segments():
        assert not any(which_ran_in_segments(model, steps))


def test_a_bad_input_does_not_keep_later_steps_on_the_tape():
    class Summed(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight).sin().sum()

    model = autoremat.optimize(Summed(WIDTH, WIDTH), "1GiB")
    with in_segments():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.randn(64, WIDTH + 1))
        for _ in range(2):
            model(torch.randn(64, WIDTH)).backward()
    assert ran_in_segments(model)


def test_create_graph_is_refused_as_on_the_tape_where_it_cannot_fit():
    model, x = Logging(), torch.randn(1024, WIDTH)
    with in_segments():
        assert which_ran_in_segments(model, [(1024, {})] * 2)[-1]
        with pytest.raises(autoremat.BudgetError, match="create_graph=True cannot be planned"):
            torch.autograd.grad(model(x), model.blocks[0].up.weight, create_graph=True)


def test_a_second_forward_pass_shares_the_budget():
    model, x = Logging(), torch.randn(1024, WIDTH)
    with in_segments():
        assert which_ran_in_segments(model, [(1024, {})] * 2)[-1]
        budget_bytes = autoremat.get_plan(model).budget_bytes
        model.zero_grad()
        assert measure_peak_bytes(lambda: (model(x) + model(x)).backward()) <= budget_bytes
