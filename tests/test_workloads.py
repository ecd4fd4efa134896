"""The benchmark's six models, held to eager and to their budgets."""

import functools

import pytest
import torch
from against_eager import check
from benchmarks.workloads import WORKLOADS, load

import autoremat


@functools.lru_cache(1)
def workload(name):
    return load(WORKLOADS[name], "cpu")


@pytest.mark.parametrize(
    ("budget", "rounding", "device"),
    [
        ("75%", 0, "cpu"),
        ("50%", 1e-3, "cpu"),
        ("min", 1e-3, "cpu"),
        pytest.param("50%", 1e-2, "cuda", marks=pytest.mark.cuda),  # atomics add in no fixed order
    ],
)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_matches_eager_inside_its_budget(name, budget, rounding, device):
    model, inputs = workload(name).model.to(device), [x.to(device) for x in workload(name).args]
    convolutional = name in ("resnet50", "unet")
    if convolutional and rounding:  # eager's own gradients are up to 2% from those in float64
        rounding = 5e-2
    plan, ours, eager = check(model, budget, *inputs, rounding=rounding)
    assert plan.capture == "traced"
    # A whole convolution does not fit in the lowest peak, so its workspace cannot be measured.
    doubt = 0.1 if convolutional and budget == "min" else 0.02 if device == "cpu" else 0.05
    assert plan.baseline_peak_bytes == pytest.approx(eager, rel=doubt)
    assert ours <= {"75%": 0.75, "50%": 0.5, "min": 0.35}[budget] * eager


def test_padded_batches_of_changing_length_stay_traced():
    """Hugging Face branches on a slice of the mask, whose bound is a size of the embeddings."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=512,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    net = LlamaForCausalLM(config)

    def loss(ids, mask):
        return net(input_ids=ids, attention_mask=mask, labels=ids).loss

    planned = autoremat.optimize(loss, "min")
    for length, padding in ((48, 5), (40, 9), (33, 0), (50, 2)):
        ids, mask = torch.randint(512, (2, length)), torch.ones(2, length, dtype=torch.long)
        mask[0, length - padding :] = 0
        ours, eager = (torch.autograd.grad(f(ids, mask), net.parameters()) for f in (planned, loss))
        torch.testing.assert_close(ours, eager)
        assert autoremat.get_plan(planned).capture == "traced"
