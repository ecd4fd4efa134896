"""Calls without gradients keep to the budget, and run the original code if they fit anyway."""

import copy

import pytest
import torch
from language import LOGITS_BYTES, Language, assert_close, observed, tokens
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


def trained(budget):
    plain = Language()
    planned = autoremat.optimize(copy.deepcopy(plain), budget)
    planned(tokens(), tokens())[0].backward()
    return planned, plain


def evaluate(model, ids):
    loss, logits = model.eval()(ids, ids)
    return loss.item(), (logits.argmax(-1) == ids).sum().item()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("budget", ["min", "25%", LOGITS_BYTES // 2])
def test_evaluation_fits_where_training_does(budget, mode, capture):
    planned, plain = trained(budget)
    plan = autoremat.get_plan(planned)
    for length in (512, 300):
        with mode():
            ours, peak_bytes = observed(planned, evaluate, tokens(length=length))
            assert_close(ours, observed(plain, evaluate, tokens(length=length))[0])
        assert peak_bytes <= plan.budget_bytes
    assert autoremat.get_plan(planned) is plan


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_are_whole_on_demand(mode, capture):
    planned, plain = trained("min")
    with mode():
        ours, eager = (torch.cat([model(tokens()), model(tokens())]) for model in (planned, plain))
    assert_close(ours, eager)


def test_a_call_that_fits_anyway_runs_the_original_code():
    planned, plain = trained("25%")
    ids, traced = tokens(length=16), []
    planned.mlp.register_forward_hook(lambda *_: traced.append(torch.compiler.is_compiling()))
    with torch.no_grad():
        logits = planned(ids)
        assert type(logits) is torch.Tensor
        assert torch.equal(logits, plain(ids))
    assert traced == [False]


def test_a_size_that_no_plan_meets_is_refused():
    planned, _ = trained(LOGITS_BYTES // 4)
    with torch.no_grad(), pytest.raises(autoremat.BudgetError, match="without gradients"):
        planned(tokens(batch=128))


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x).sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_that_does_not_trace_is_refused_with_a_budget_that_it_meets(mode):
    model = Branching(nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3))
    x = torch.randn(8, 3, 32, 32)
    with mode():
        wanted, eager_bytes = model(x), measure_peak_bytes(lambda: model(x))
        autoremat.optimize(model, eager_bytes // 2)
        model(x[:1])
        with pytest.raises(autoremat.BudgetError, match="cannot be split") as refusal:
            model(x)
        assert eager_bytes <= refusal.value.minimum_bytes <= 1.1 * eager_bytes
        autoremat.optimize(model, refusal.value.minimum_bytes)
        assert torch.equal(model(x), wanted)


def test_a_share_never_ends_an_evaluation():
    planned, plain = trained("10%")
    with torch.no_grad():
        ids = tokens(batch=40)
        ours, peak_bytes = observed(planned, evaluate, ids)
        assert_close(ours[0], evaluate(plain, ids))
    assert peak_bytes < 2 * LOGITS_BYTES


def test_transformer_layers_keep_their_inference_kernels():
    """Those leave zeros at padded positions, and give way to any torch function mode."""

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(16, 2048)

        def forward(self, x, padding):
            return self.head(self.encoder(x, src_key_padding_mask=padding))

    plain, x = Masked().eval(), torch.randn(2, 128, 16)
    padding = torch.arange(128) >= torch.tensor([[128], [64]])
    with torch.no_grad():
        ours = autoremat.optimize(copy.deepcopy(plain), "min")(x, padding)
        assert_close(ours, plain(x, padding))


def test_local_variables_count_in_whether_the_original_code_fits():
    """A graph frees each of these at its last use, and Python when the function returns."""
    layer = nn.Linear(256, 256)

    def chain(x):
        a = layer(x)
        b = a.sin()
        c = b.cos()
        d = c.tanh()
        return d.exp().sum()

    planned, x = autoremat.optimize(chain, "3MiB"), torch.randn(1024, 256)
    with torch.no_grad():
        assert measure_peak_bytes(lambda: planned(x)) <= 3 << 20
