"""Whatever else is done to deferred logits sees what it would in eager."""

import copy
import io
import pickle
import re

import pytest
import torch
from language import (
    CLASSES,
    LOGITS_BYTES,
    Language,
    assert_close,
    cross_entropy,
    observed,
    tokens,
)
from torch.utils.checkpoint import checkpoint

import autoremat


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def hook(loss, logits):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient.clone()) or 2 * gradient)
    loss.backward()
    return seen


def retained(loss, logits):
    logits.retain_grad()
    (loss + logits[:, 0].mean()).backward()
    return logits.grad


def hook_on_a_result(loss, logits):
    seen, scores = [], logits[:, 1:].log_softmax(-1)
    total = loss + scores[..., 0].mean()
    scores.register_hook(seen.append)
    total.backward()
    return seen


def edited(loss, logits):
    before = logits.softmax(-1)[..., 0]
    logits[:, :5].mul_(2)
    (logits.square().mean() + before.sum()).backward()
    return logits.detach()


def edited_twice(loss, logits):
    logits = logits.clone()  # eager's are a view, whose hooks an edit would bypass
    first, last, seen = logits[:, :80], logits[:, 40:], []
    first.mul_(2)
    last.masked_fill_(torch.arange(CLASSES) % 2 > 0, 1.0)
    total = loss + last.square().mean() + first.tanh().mean()
    logits.register_hook(seen.append)
    total.backward()
    return first.detach().numpy().sum().item(), logits.detach(), seen


def edited_then_filled(loss, logits):
    logits[:, 1:].div_(0.5).add_(1)
    Doubled.apply(logits).square().mean().backward()


def twice(loss, logits):
    total = loss + logits.logsumexp(-1).mean()
    total.backward(retain_graph=True)
    total.backward()


def named_input(loss, logits):
    loss.backward(inputs=[logits])
    return logits.grad


def made_a_leaf(loss, logits):
    leaf = logits.detach().requires_grad_()
    leaf.square().mean().backward()
    logits.backward(leaf.grad)
    return leaf.grad


USES = {
    "numpy": lambda _, logits: torch.from_numpy(logits.detach().numpy()),
    "pointer": lambda _, logits: logits.data_ptr() != 0,
    "printed": lambda _, logits: re.findall(r"-?\d\.\d", str(logits.detach())),
    "pickled": lambda _, logits: pickle.loads(pickle.dumps(logits.detach())),
    "saved": lambda _, logits: saved(logits.detach()),
    "copied": lambda _, logits: copy.deepcopy(logits.detach()),
    "sampled": lambda _, logits: torch.multinomial(logits[:, -1].softmax(-1), 1),
    "described": lambda _, x: (x.shape, x.stride(), x.requires_grad, x.is_leaf, len(x), x.mT.shape),
    "template": lambda _, logits: (logits.new_ones(3), torch.arange(3).type_as(logits)),
    "gradient": torch.autograd.grad,
    "custom function": lambda _, logits: Doubled.apply(logits).mean().backward(),
    "checkpoint": lambda _, x: checkpoint(torch.tanh, x, use_reentrant=False).mean().backward(),
    "noise": lambda _, logits: torch.dropout(logits, 0.5, True).mean().backward(),
    "across rows": lambda _, logits: logits.softmax(1).amax(-1).mean().backward(),
} | {
    use.__name__: use
    for use in (
        *(hook, retained, hook_on_a_result, twice, named_input, made_a_leaf),
        *(edited, edited_twice, edited_then_filled),
    )
}


@pytest.fixture(scope="module")
def pairs():
    return {}


@pytest.fixture
def models(pairs, capture):
    """Planning is shared, since every use starts from the same call."""
    if capture not in pairs:
        plain = Language()
        pairs[capture] = autoremat.optimize(copy.deepcopy(plain), "min"), plain
    return pairs[capture]


@pytest.mark.parametrize("use", USES)
def test_any_use_gets_eagers_values(use, models):
    def step(model, ids):
        return USES[use](*model(ids, ids))

    ours, eager = (observed(model, step, tokens(length=128))[0] for model in models)
    assert_close(ours, eager)


def test_a_gradient_penalty_goes_through_deferred_logits(capture):
    def step(model, ids):
        loss = cross_entropy(model(ids), ids)
        (gradient,) = torch.autograd.grad(loss, model.mlp[0].weight, create_graph=True)
        gradient.square().sum().backward()

    plain = Language()
    planned = autoremat.optimize(copy.deepcopy(plain), "min")
    (ours, peak_bytes), (eager, _) = (observed(model, step, tokens()) for model in (planned, plain))
    assert_close(ours, eager)
    assert peak_bytes < LOGITS_BYTES


@pytest.mark.parametrize("foreign_memory", [False, True])
def test_logits_read_after_the_optimizers_step_are_the_forward_passes(foreign_memory, capture):
    model, ids = Language(), tokens()
    if foreign_memory:  # as for weights that are mapped from a file
        model.head = torch.nn.Linear(16, 16 * CLASSES)
        model.head.weight.data = torch.from_numpy(model.head.weight.detach().numpy().copy())
        ids = tokens(length=32)
    expected = model(ids).detach()
    loss, logits = autoremat.optimize(model, "min")(ids, ids)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=10.0).step()
    assert type(logits) is not torch.Tensor
    assert_close(logits.detach().numpy().sum(-1).tolist(), expected.numpy().sum(-1).tolist())


def test_a_whole_read_that_cannot_fit_names_the_callers_line(capture):
    loss, logits = autoremat.optimize(Language(), LOGITS_BYTES // 2)(tokens(), tokens())
    with pytest.raises(autoremat.BudgetError, match=r"test_whole_reads\.py:\d+"):
        logits.detach().numpy()
    loss.backward()
    assert logits.detach().numpy().shape == logits.shape


def test_a_whole_read_that_can_fit_keeps_the_budget(capture):
    def step(model, ids):
        loss, logits = model(ids, ids)
        total = logits.detach().numpy().sum()
        loss.backward()
        return float(total)

    plain, budget_bytes = Language(), 3 * LOGITS_BYTES // 2
    planned = autoremat.optimize(copy.deepcopy(plain), budget_bytes)
    for _ in range(3):
        ours, peak_bytes = observed(planned, step, tokens())
        assert_close(ours, observed(plain, step, tokens())[0])
        assert peak_bytes <= budget_bytes


def test_a_second_backward_pass_is_refused_as_in_eager(capture):
    loss = cross_entropy(autoremat.optimize(Language(), "min")(tokens()), tokens())
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
