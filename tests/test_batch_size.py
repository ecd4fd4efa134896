import copy

import pytest
import torch
import torch.nn.functional as F
from against_eager import observe
from torch import nn

import autoremat
from autoremat import batch_size

BUDGET_BYTES = 1 << 20


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels, weight=None):
        return F.cross_entropy(self.layers(x), labels, weight)


def batch(size):
    return torch.randn(size, 64), torch.randint(64, (size,))


@pytest.fixture
def tried(monkeypatch):
    """The inputs of each plan that the search makes."""
    inputs = []

    def analyze(model, budget, args, kwargs, **options):
        inputs.append((args, kwargs))
        return autoremat.analyze(model, budget, args, kwargs, **options)

    monkeypatch.setattr(batch_size, "analyze", analyze)
    return inputs


def test_the_answer_trains_and_one_more_is_refused(capture, tried):
    model = Classifier()
    size = autoremat.max_batch_size(model, BUDGET_BYTES, batch(8))
    assert len(tried) <= 12
    assert "forward" not in vars(model)
    assert all(parameter.grad is None for parameter in model.parameters())

    planned = autoremat.optimize(copy.deepcopy(model), BUDGET_BYTES)
    assert observe(planned, *batch(size)).peak_bytes <= BUDGET_BYTES
    assert observe(model, *batch(size)).peak_bytes > BUDGET_BYTES
    with pytest.raises(autoremat.BudgetError):
        autoremat.optimize(model, BUDGET_BYTES, batch(size + 1))


def test_it_also_searches_downwards_and_leaves_other_tensors_alone(tried):
    x, labels = batch(5000)
    keywords = {"labels": labels, "weight": torch.ones(64)}
    size = autoremat.max_batch_size(Classifier(), BUDGET_BYTES, x, keywords, exact=True)
    assert len(tried) <= 8
    assert {len(x) for x, _ in tried} >= {size, size + 1}
    assert {len(kwargs["weight"]) for _, kwargs in tried} == {64}


def test_a_named_device_needs_no_memory_for_the_batch(tried):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    x = torch.ones(2**16, 2, 64)
    size = autoremat.max_batch_size(model, "40GiB", x, batch_dim=1, device="H100")
    assert 2 <= (40 << 30) / (size * x[:, 0].nbytes) < 6
    assert all(each.is_meta and len(each) == len(x) for each, _ in tried)


def test_auto_is_the_devices_memory_even_if_the_example_is_too_large():
    model, x = nn.Linear(2**10, 2**10), torch.empty(100, 2**16, 2**10, device="meta")
    size = autoremat.max_batch_size(model, "auto", x, device="T4")
    assert autoremat.analyze(model, "auto", x[:size], device="T4").peak_bytes < 14 << 30
    with pytest.raises(autoremat.BudgetError):
        autoremat.analyze(model, "auto", x[: size + 1], device="T4")


def test_when_not_even_one_sample_fits():
    with pytest.raises(autoremat.BudgetError) as refusal:
        autoremat.max_batch_size(Classifier(), "20kB", batch(4))
    assert autoremat.max_batch_size(Classifier(), refusal.value.minimum_bytes, batch(4)) >= 1


def test_bad_input():
    with pytest.raises(ValueError, match="No example input is a tensor"):
        autoremat.max_batch_size(Classifier(), "1GB", (3,))
    layer = nn.Linear(64, 64)
    with pytest.raises(ValueError, match="does not depend on the size of the batch"):
        autoremat.max_batch_size(lambda x: layer(x[0]).sum(), "1MB", torch.ones(2, 64))


@pytest.mark.parametrize("answer", [0, 1, 2, 37, 1000])
@pytest.mark.parametrize("guess", [1, 2, 36, 37, 38, 5000])
def test_the_search_is_exact_from_any_guess(answer, guess):
    def accepts(size):
        assert size >= 1
        return size <= answer

    assert batch_size._last_accepted(accepts, guess) == answer
