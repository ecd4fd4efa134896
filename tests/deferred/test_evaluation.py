"""Calls without gradients keep to the budget, and run the original code if they fit anyway."""

import copy

import pytest
import torch
import transformers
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


def test_a_budget_too_small_to_trace_in_is_refused_with_one_that_would_do():
    model, x = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 256)), torch.randn(64, 16)
    with torch.no_grad():
        with pytest.raises(autoremat.BudgetError, match="without gradients") as refusal:
            autoremat.optimize(model, 4096)(x)
        autoremat.optimize(model, refusal.value.minimum_bytes)
        assert measure_peak_bytes(lambda: model(x)) <= refusal.value.minimum_bytes


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x).sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_that_does_not_trace_is_stopped_inside_the_budget(mode):
    """In inference mode the meter sees `batch_norm` itself, which does not declare its writes."""
    model = Branching(nn.BatchNorm2d(3), nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3))
    x = torch.randn(8, 3, 32, 32)

    def refused():
        with pytest.raises(autoremat.BudgetError, match="cannot be split") as refusal:
            model(x)
        assert eager_bytes // 2 < refusal.value.minimum_bytes <= 1.1 * eager_bytes

    with mode():
        wanted, eager_bytes = model(x), measure_peak_bytes(lambda: model(x))
        autoremat.optimize(model, eager_bytes // 2)
        model(x[:1])
        buffers = [buffer.clone() for buffer in model.buffers()]
        assert measure_peak_bytes(refused) <= eager_bytes // 2
        assert_close(list(model.buffers()), buffers)
        autoremat.optimize(model, int(1.1 * eager_bytes))
        assert torch.equal(model(x), wanted)


def decoder(layers=2):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, ids):
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)


def test_a_long_prompt_runs_in_chunks_and_a_short_one_is_never_traced():
    plain, ids, traced = decoder(), torch.randint(3, 64, (8, 256)), set()
    (wanted, _), eager_bytes = observed(plain, generate, ids)
    planned = autoremat.optimize(copy.deepcopy(plain), budget_bytes := eager_bytes // 2)
    hook = planned.model.register_forward_hook(lambda *_: traced.add(torch.compiler.is_compiling()))
    assert torch.equal(generate(planned, ids[:2]), wanted[:2])
    assert traced == {False}
    hook.remove()
    for _ in range(2):
        (found, _), peak_bytes = observed(planned, generate, ids)
        assert torch.equal(found, wanted)
        assert peak_bytes <= budget_bytes


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_step_of_decoding_is_charged_only_for_what_it_adds_to_the_cache():
    plain, ids = decoder(layers=8), torch.randint(3, 64, (8, 256))
    with torch.no_grad():
        cache = plain(ids).past_key_values
        layer_bytes = 2 * cache.layers[0].keys.nbytes
        wanted = plain(ids[:, :1], past_key_values=copy.deepcopy(cache)).logits
        planned = autoremat.optimize(copy.deepcopy(plain), 2 * layer_bytes)
        assert torch.equal(planned(ids[:, :1], past_key_values=cache).logits, wanted)
        autoremat.optimize(planned, layer_bytes // 4)
        with pytest.raises(autoremat.BudgetError, match="without gradients"):
            planned(ids[:, :1], past_key_values=cache)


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
