"""Work on logits that reduces them token by token runs in chunks, inside the budget."""

import copy

import pytest
import torch
import torch.nn.functional as F
from language import (
    CLASSES,
    LOGITS_BYTES,
    WIDTH,
    Language,
    against_eager,
    assert_close,
    cross_entropy,
    observed,
    tokens,
)

import autoremat


def own_loss(model, ids):
    loss, _ = model(ids, ids)
    (loss / 4).backward()
    return loss.detach()


def callers_loss(model, ids):
    loss = cross_entropy(model(ids)[:, :-1].contiguous(), ids[:, 1:])
    loss.backward()
    return loss.detach()


def preferences(model, ids):
    chosen = model(ids)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    good, bad = (chosen * (ids[:, 1:] > 100)).sum(-1).chunk(2)
    F.softplus(0.01 * (bad - good)).mean().backward()
    return good.tolist(), bad.tolist()


def metrics(model, ids):
    loss, logits = model(ids, ids)
    with torch.no_grad():
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        right = logits.argmax(-1) == ids
    logged = entropy.mean().item(), right.sum().item()
    loss.backward()
    return logged


def added_loss(model, ids):
    loss, logits = model(ids, ids)
    (loss + 0.1 * logits.logsumexp(-1).square().mean()).backward()


def chosen_rows(model, ids):
    mask = ids % 3 > 0
    F.cross_entropy(model(ids)[mask], ids[mask]).backward()


def row_by_row(model, ids):
    logits = model(ids)
    rows = [row.log_softmax(-1).gather(-1, i[:, None]) for row, i in zip(logits, ids, strict=True)]
    torch.stack(rows).mean().backward()


def read_before_the_loss(model, ids):
    chosen = model(ids).log_softmax(-1).gather(-1, ids[..., None])
    lowest = chosen.min().item()
    seen = chosen.tolist()[0][0]
    (chosen * chosen.detach().exp()).sum().backward()
    return lowest, seen


def tempered_in_place(model, ids):
    logits = model(ids)[:, :-1]
    logits /= 0.7
    logits.sub_(logits.amax(-1, keepdim=True).detach())
    cross_entropy(logits, ids[:, 1:]).backward()


def policy(model, ids):
    actions = torch.distributions.Categorical(logits=model(ids))
    (actions.log_prob(ids).mean() + 0.01 * actions.entropy().mean()).backward()


@pytest.mark.parametrize(
    "step",
    [
        *(own_loss, callers_loss, preferences, metrics),
        *(added_loss, chosen_rows, row_by_row, read_before_the_loss),
        *(tempered_in_place, policy),
    ],
)
def test_logits_are_never_whole(step, capture):
    assert against_eager(step) < LOGITS_BYTES / 2


@pytest.mark.parametrize("step", [own_loss, preferences])
@pytest.mark.parametrize("budget", ["25%", LOGITS_BYTES // 2])
def test_a_budget_holds_for_a_tied_and_capped_head(step, budget, capture):
    assert against_eager(step, budget, Language(tied=True, cap=5.0)) < LOGITS_BYTES


@pytest.mark.parametrize("step", [own_loss, callers_loss])
def test_lengths_may_change(step, capture):
    batches = [tokens(length=n) for n in (512, 400, 450, 16, 600)]
    assert against_eager(step, LOGITS_BYTES // 2, batches=batches) < LOGITS_BYTES / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_call_keeps_its_own_autocast(dtype, capture):
    def step(model, ids):
        with torch.autocast("cpu", dtype):
            logits = model(ids)
        assert logits.dtype == dtype
        loss = cross_entropy(logits, ids)
        (1024 * loss).backward()
        return loss.detach()

    assert against_eager(step, tolerance=3e-2) < LOGITS_BYTES / 2


def test_a_teachers_logits_wait_inside_the_students_budget(capture):
    def distil(teacher):
        def step(student, ids):
            with torch.no_grad():
                taught = teacher(ids).log_softmax(-1)
            learnt = student(ids).log_softmax(-1)
            F.kl_div(learnt, taught, log_target=True, reduction="batchmean").backward()

        return step

    plain, budget_bytes = [Language(), Language().requires_grad_(False)], LOGITS_BYTES // 2
    student, teacher = (autoremat.optimize(copy.deepcopy(x), budget_bytes) for x in plain)
    eager, _ = observed(plain[0], distil(plain[1]), tokens())
    for _ in range(2):
        ours, peak_bytes = observed(student, distil(teacher), tokens())
        assert_close(ours, eager)
        assert peak_bytes <= budget_bytes


@pytest.mark.parametrize(("budget", "exact"), [("1GiB", False), ("100%", False), ("min", True)])
def test_logits_are_plain_where_nothing_is_gained(budget, exact, capture):
    model = autoremat.optimize(Language(), budget, exact=exact)
    for _ in range(2):
        assert type(model(tokens())) is torch.Tensor


def test_planning_ahead_covers_the_deferred_head(capture):
    plan = autoremat.analyze(Language(), "min", (tokens(), tokens()))
    assert plan.peak_bytes < LOGITS_BYTES / 2 < 2 * LOGITS_BYTES < plan.baseline_peak_bytes
    assert any("deferred" in note for note in plan.notes)


def test_an_adapter_that_widens_its_rank_is_not_taken_for_a_head(capture):
    """Its result reaches the logits through wide tensors alone, so nothing was deferred."""
    model = Language()
    model.embed = torch.nn.Embedding(2048, 2)
    model.mlp = torch.nn.Sequential(torch.nn.Linear(2, 256), torch.nn.Tanh())
    model.head = torch.nn.Linear(256, 4096).requires_grad_(False)
    assert against_eager(own_loss, model=model) < LOGITS_BYTES


def test_a_recorded_step_defers_no_adapter(recorded):
    """Each was deferred and then made whole off the tape, which broke the first step's budget."""
    model, nn = Language(), torch.nn
    layers = [
        (nn.Linear(128, 4), nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 128)) for _ in "ab"
    ]
    model.mlp = nn.Sequential(nn.Linear(16, 128), *sum(layers, ()), nn.Linear(128, 16), nn.Tanh())
    autoremat.optimize(model, "min")(ids := tokens(), ids)[0].backward()
    notes = autoremat.get_plan(model).notes
    assert any(note.startswith("8.0 MiB of logits are deferred") for note in notes)


def test_a_recorded_step_counts_the_hidden_states_that_its_logits_keep(recorded):
    """It shows where the peak is in the backward pass, as with a frozen head."""
    model, nn = Language(), torch.nn
    wide = nn.Linear(128, 1024), nn.GELU(), nn.Linear(1024, 128), nn.LayerNorm(128)
    model.mlp, model.head = nn.Sequential(nn.Linear(16, 128), *wide), nn.Linear(128, 2048)
    model.requires_grad_(False).mlp[0].requires_grad_()
    against_eager(own_loss, model=model)


class Rescaled(torch.nn.Module):
    def forward(self, x):
        return x * x.detach().repeat(1, 1, 16).sin().mean(-1, keepdim=True)


def test_a_recorded_step_catches_up_beside_the_gradients_of_its_own_loss(recorded):
    """Those exist when the forward pass ends, before what the plan keeps has been made again."""
    model, nn = Language(), torch.nn
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6))
    model.embed, model.head = nn.Embedding(CLASSES, 64), nn.Linear(64, CLASSES)
    model.mlp = nn.Sequential(*blocks, Rescaled())
    against_eager(own_loss, "10MiB", model)


def test_a_loss_for_each_sample_holds_no_head_gradient_for_each():
    def step(model, ids):
        logits = model(ids)
        sum(F.cross_entropy(*pair) for pair in zip(logits, ids, strict=True)).backward()

    batches, head_bytes = [tokens(batch=32, length=32)] * 2, 4 * WIDTH * CLASSES
    assert against_eager(step, batches=batches) < 24 * head_bytes


class Caching(Language):
    """Also returns the keys of its layers, as a decoder does by default."""

    def forward(self, ids):
        hidden, keys = self.embed(ids), []
        for _ in range(12):
            keys.append(self.mlp[0](hidden))
            hidden = hidden + self.mlp[1:](keys[-1])
        return cross_entropy(logits := self.head(hidden), ids), logits, keys


def test_a_cache_that_the_caller_drops_leaves_its_room_to_the_backward_pass():
    def dropping(model, ids):
        model(ids)[0].backward()

    def holding(model, ids):
        loss, _, keys = model(ids)
        loss.backward()
        return [key.detach() for key in keys]

    ids = tokens(batch=8)
    dropped, held = (
        against_eager(x, model=Caching(), batches=[ids] * 3) for x in (dropping, holding)
    )
    assert dropped < 0.95 * held
