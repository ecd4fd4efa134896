"""Measuring kernels on a GPU trips no assert, finds their workspace and leaves nothing behind."""

import gc
import threading

import mockgpu
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.cost import measure
from autoremat.peak import measure_peak_bytes

MIB = 1 << 20


class Function(nn.Module):
    def __init__(self, function, width=64):
        super().__init__()
        self.linear, self.function = nn.Linear(width, width), function

    def forward(self, x, *others):
        return self.function(self.linear(x), *others).square().mean()


def peak_of(model, *inputs):
    model.zero_grad()
    return measure_peak_bytes(lambda: model(*inputs).backward(), "cuda")


def tiny_llava():
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    config = LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 64, **sizes},
        vision_config={"image_size": 16, "patch_size": 8, **sizes},
        image_token_index=1,
        image_seq_length=4,
    )
    ids = torch.randint(2, 64, (2, 48))
    ids[:, 1:5] = 1
    images = {"pixel_values": torch.randn(2, 3, 16, 16)}
    return LlavaForConditionalGeneration(config), {"input_ids": ids, "labels": ids, **images}


def tiny_qwen_vl():
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    tokens = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
    ids = torch.randint(4, 64, (2, 48))
    ids[:, 0], ids[:, 1:5] = 3, 1
    images = {
        "pixel_values": torch.randn(32, 96),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (ids == 1).int(),
    }
    return Qwen2VLForConditionalGeneration(config), {"input_ids": ids, "labels": ids, **images}


@pytest.mark.parametrize("build", [tiny_llava, tiny_qwen_vl])
def test_image_tokens_among_the_text_trip_no_assert(build):
    def step():
        model.zero_grad()
        model(**batch, use_cache=False).loss.backward()
        return [weight.grad for weight in model.parameters()]

    model, batch = build()
    expected = step()
    autoremat.optimize(model, "min")
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-5)


CHECKED = {
    "masked_scatter": lambda x, mask: x.masked_scatter(mask[:, None].expand_as(x), x[:3] * 2),
    "mask_assignment": lambda x, mask: x.index_put((mask,), x[:3] * 2),
    "repeats": lambda x, mask: x.repeat_interleave(mask.long(), 0, output_size=3),
    "probabilities": lambda x, _: F.binary_cross_entropy(x.sigmoid(), torch.rand_like(x)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_a_kernel_that_checks_its_data_trips_no_assert(name, capture):
    """The probabilities have the size of the weight, which measuring must not borrow for them."""
    model, inputs = Function(CHECKED[name]), (torch.randn(64, 64), torch.arange(64) < 3)
    autoremat.optimize(model, "min")
    peak_of(model, *inputs)
    assert peak_of(model, *inputs) <= autoremat.get_plan(model).budget_bytes


def attention(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask, 0.1)


@pytest.mark.parametrize("profiled", [False, True])
def test_attentions_workspace_is_counted_from_the_first_step_on(profiled):
    """Its seeds are host tensors. Under the user's profiler only the allocator's totals tell."""
    with mockgpu.shapes_only():
        model = autoremat.optimize(Function(attention, 128).bfloat16(), "min")
        x = torch.zeros(8 + profiled, 4, 1024, 128, dtype=torch.bfloat16)
        mask = x.new_zeros(len(x), 1, 1, 1024)
        with torch.autograd.profiler.profile(profiled):
            peaks = [peak_of(model, x, mask) for _ in range(2)]
    assert max(peaks) <= autoremat.get_plan(model).budget_bytes <= 1.4 * peaks[1]


def test_a_kernel_that_the_lowest_plan_runs_in_place_takes_no_more_while_measured():
    """The gradient of the scaled table is scaled in turn, and is nearly all of the peak."""
    table = nn.Embedding(100_000, 64)
    scale = torch.full((), 2.0)
    with mockgpu.shapes_only():
        step = autoremat.optimize(lambda ids: F.embedding(ids, table.weight * scale).sum(), "min")
        ids = torch.zeros(8, dtype=torch.long)
        first_bytes = measure_peak_bytes(lambda: step(ids).backward(), "cuda")
    assert first_bytes <= autoremat.get_plan(step).budget_bytes < 1.5 * table.weight.nbytes


def test_a_sum_whose_staging_buffer_exceeds_the_budget_is_not_run_to_find_out():
    """The whole head's tensors fit, but the gradient of its bias would stage 64 MiB."""
    head, x = nn.Linear(16, 4096).bfloat16(), torch.zeros(2048, 16, dtype=torch.bfloat16)
    with mockgpu.shapes_only():
        step = autoremat.optimize(lambda x: head(x).tanh().sum(), "64MiB")
        assert measure_peak_bytes(lambda: step(x).backward(), "cuda") <= 64 * MIB


def segmenter(memory_format):
    """A step whose input is far larger than anything that it makes."""
    net = nn.Sequential(nn.Conv2d(64, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    net.to(memory_format=memory_format)
    return lambda x: net(x).log_softmax(1).mean(), torch.zeros(2, 64, 256, 256)


@pytest.mark.mock
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("budget", ["min", "16MiB"])
def test_measuring_a_convolution_copies_no_large_input(memory_format, budget):
    """Neither to make up a slice of it, nor to reorder it for a variant that cannot fit."""
    with mockgpu.shapes_only():
        loss, x = segmenter(memory_format)
        step = autoremat.optimize(loss, budget)
        first_bytes = measure_peak_bytes(lambda: step(x).backward(), "cuda")
    assert first_bytes <= autoremat.get_plan(step).budget_bytes <= x.nbytes / 2


@pytest.mark.mock
@pytest.mark.parametrize("budget", ["min", "30%"])
def test_a_convolution_that_would_be_unfolded_is_not_run_whole(budget):
    """Without cuDNN, as for 3D in half precision under some versions, it takes 27 inputs."""
    net = nn.Sequential(nn.Conv3d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1))
    x = torch.zeros(1, 8, 128, 64, 64)
    with mockgpu.shapes_only(), torch.backends.cudnn.flags(enabled=False):
        eager_bytes = measure_peak_bytes(lambda: net(x).sum().backward(), "cuda")
        step = autoremat.optimize(lambda x: net(x).sum(), budget)
        first_bytes = measure_peak_bytes(lambda: step(x).backward(), "cuda")
    assert first_bytes <= autoremat.get_plan(step).budget_bytes <= 0.3 * eager_bytes


@pytest.mark.mock
def test_min_covers_a_workspace_that_only_measuring_reveals(monkeypatch):
    monkeypatch.setattr("autoremat.cost.costs.Costs.likely_bytes", lambda *_: 0)
    with mockgpu.shapes_only():
        loss, x = segmenter(torch.channels_last)
        step = autoremat.optimize(loss, "min")
        first_bytes = measure_peak_bytes(lambda: step(x).backward(), "cuda")
    plan = autoremat.get_plan(step)
    assert 2 * plan.peak_bytes < first_bytes <= plan.budget_bytes


def test_planning_leaves_no_memory_and_no_draw_behind(capture):
    model = Function(lambda x: F.dropout(x) + torch.randn(x.shape, device="cpu").to(x.device), 96)
    x = torch.randn(512, 96)
    model(x).backward()
    model.zero_grad()
    gc.collect()  # or an earlier test's tensors could be freed meanwhile
    before = torch.cuda.memory_allocated(), torch.get_rng_state(), torch.cuda.get_rng_state()
    autoremat.analyze(model, "min", (x,))
    after = torch.cuda.memory_allocated(), torch.get_rng_state(), torch.cuda.get_rng_state()
    torch.testing.assert_close(after, before)


@pytest.mark.mock
def test_a_rank_on_another_gpu_leaves_the_first_alone(capture):
    def allocations():
        return torch.cuda.memory_stats(0).get("allocation.all.allocated", 0)

    with torch.cuda.device(1):
        before, model = allocations(), Function(lambda x: x + torch.randn(x.shape, device="cuda"))
        autoremat.optimize(model, "1GiB")(torch.randn(333, 64)).backward()
    assert allocations() == before


def test_cudnn_benchmarks_a_convolution_on_each_thread_that_will_run_it(monkeypatch):
    """It keeps its choice of algorithm for each thread, and recomputation runs on autograd's."""

    def watched(kernel, *rest):
        threads.setdefault(kernel.func.__name__, set()).add(threading.get_ident())
        return measured(kernel, *rest)

    threads, measured, here = {}, measure._measured, {threading.get_ident()}
    monkeypatch.setattr(measure, "_measured", watched)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        autoremat.analyze(nn.Conv2d(4, 4, 3), "min", (torch.randn(2, 4, 8, 8),))
    there = threads["convolution_backward.default"]
    assert there.isdisjoint(here) and threads["convolution.default"] == here | there


@pytest.mark.mock
def test_auto_fits_the_fullest_gpu_of_a_model_that_spans_two(monkeypatch):
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 512, False, device="cuda:1")

        def forward(self, x):
            return self.second(self.first(x).to("cuda:1")).square().mean()

    monkeypatch.setattr(
        "autoremat.run.card.free_bytes", lambda device: (100, 10)[device.index] * MIB
    )
    model = autoremat.optimize(Spread(), "auto")
    model(torch.randn(256, 64)).backward()
    assert MIB < autoremat.get_plan(model).budget_bytes <= 8 * MIB
