"""When a budget is refused, and what the error then says."""

import re

import pytest
import torch
from torch import nn

import autoremat
from autoremat.compat import accelerator
from autoremat.peak import measure_peak_bytes

MIB = 1 << 20


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def deep(count=6, width=64):
    return Mean(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)))


def peak_of(model, x):
    model.zero_grad()
    return measure_peak_bytes(lambda: model(x).backward())


def refusal(model, budget, x, **options):
    with pytest.raises(autoremat.BudgetError) as caught:
        autoremat.optimize(model, budget, (x,), **options)
    return caught.value


IRREDUCIBLE = {
    "gradients": lambda: (deep(2, 512), torch.randn(4, 512)),
    "table": lambda: (Mean(nn.Embedding(20_000, 32)), torch.randint(100, (4, 16))),
    "workspace": lambda: (Mean(nn.Conv2d(16, 16, 3)), torch.randn(1, 16, 160, 160)),
}


@pytest.mark.parametrize("name", IRREDUCIBLE)
@pytest.mark.parametrize("as_share", [False, True])
def test_eagers_own_peak_is_accepted_though_it_leaves_no_margin(name, as_share):
    model, x = IRREDUCIBLE[name]()
    eager_bytes = peak_of(model, x)
    autoremat.optimize(model, "100%" if as_share else eager_bytes, (x,))
    assert peak_of(model, x) <= eager_bytes
    assert autoremat.get_plan(model).baseline_peak_bytes == pytest.approx(eager_bytes, rel=0.01)


def test_outputs_that_the_caller_drops_are_no_reason_to_refuse():
    """Eager fits only because the caller keeps nothing but the sum. One who keeps more is told."""

    def dropping():
        (model(x) * x).sum().backward()

    model, x = nn.Linear(1024, 1024), torch.randn(256, 1024)
    eager_bytes = measure_peak_bytes(dropping)
    autoremat.optimize(model, eager_bytes, (x,))
    model.zero_grad()
    assert measure_peak_bytes(dropping) <= eager_bytes
    output = model(x)
    with pytest.raises(autoremat.BudgetError) as caught:
        (output * x).sum().backward()
    assert caught.value.minimum_bytes > eager_bytes + output.nbytes - 100


def test_a_near_miss_shows_two_different_sizes():
    model, x = deep(), torch.randn(2048, 64)
    minimum_bytes = refusal(model, "10kB", x, exact=True).minimum_bytes
    for short_bytes in (20_000, 2000, 8):
        message = str(refusal(model, minimum_bytes - short_bytes, x, exact=True))
        asked, needed = re.match(r"Cannot fit (.*?)\. The .* needs (.*?) \(", message).groups()
        assert asked != needed


def test_gradients_are_named_and_a_smaller_batch_is_not_advised():
    message = str(refusal(deep(2, 512), "1MiB", torch.randn(4, 512)))
    assert "The new gradients alone take 2.0 MiB." in message
    assert message.endswith('Raise the budget, use "min" or train fewer weights.')


def test_outputs_and_the_users_line_are_named():
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(0)

    message = str(refusal(Wide(8, 256), "1MiB", torch.randn(2048, 8), exact=True))
    assert "What the model returns takes 2.0 MiB" in message
    assert "test_refusals.py:" in message
    assert "`exact=True` rules out chunking." in message


def test_a_device_that_cannot_keep_a_budget_is_refused_by_name():
    with pytest.raises(ValueError, match=r"cannot train on a 'mps' device.* random generator"):
        accelerator.prepare([torch.device("mps")])
    accelerator.require_supported(torch.device("xpu"))
