"""Both formats give eager's results, inside the budget."""

import collections
from pathlib import Path

import pytest
import torch
import transformers
from exporting.networks import Around, TinyLanguageModel, TwoHeads
from exporting.runs import (
    Case,
    export_both,
    in_cpp,
    in_python,
    load,
    program,
    require_as_eager,
    run,
)
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, ResNet

SCORES, MEAN = 0, 3


@pytest.fixture(scope="module")
def two_heads(tmp_path_factory):
    torch.manual_seed(0)
    model, root = TwoHeads(), tmp_path_factory.mktemp("two_heads")
    return model, export_both(
        model, root, model.inputs(2048), {"scale": 0.5}, budget="50%", exact=True
    )


def case_of(batch_size, **options):
    return Case(TwoHeads.inputs(batch_size), {"scale": 0.5}, **options)


def test_the_example_fits_in_half_of_eagers_peak(two_heads, driver):
    model, root = two_heads
    peak_bytes = require_as_eager(model, root, driver, case_of(2048, used=(SCORES, MEAN)), True)
    assert program(root / "python")["budget_bytes"] < 0.55 * peak_bytes


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [
        (2047, {"used": (SCORES,)}),
        (2, {"used": (MEAN,)}),
        (2048, {"used": (SCORES,), "train": False}),
        (1, {"used": (SCORES,), "train": False}),
        (100, {"train": False, "grad": False}),
        (100, {"grad": False}),
    ],
)
def test_modes_smaller_batches_and_unused_outputs(two_heads, driver, batch_size, options):
    """An unused output gives its weights None, and keeps its NaNs from the others."""
    require_as_eager(*two_heads, driver, case_of(batch_size, **options), exact=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.repeat(300, 1), "has 2400 samples, and this export was planned for 1 to 2048"),
        (lambda x: x[:0], "has 0 samples"),
        (lambda x: x[:1], "batch of 1 could not be exported in train mode.*more than 1 value"),
        (lambda x: x[:, :9], r"`x`.* has shape \[8, 9\], and must have shape \[8, 16\]"),
        (lambda x: x[:, 0], r"`x`.* has shape \[8\], and must have shape \[8, 16\]"),
        (
            lambda x: x[:5],
            r"`extra\['offset'\]`.* has shape \[8, 1\], and must have shape \[5, 1\]",
        ),
        (lambda x: x.double(), r"`x`.* is (torch.float64|Double) on cpu, and must be"),
        (lambda x: x.requires_grad_(), "`x`.* requires a gradient, and was exported without"),
    ],
)
def test_wrong_inputs_are_named(two_heads, driver, change, message):
    (x, extra), root = TwoHeads.inputs(8), two_heads[1]
    case = Case((change(x), extra))
    with pytest.raises(ValueError, match=message):
        in_python(load(root / "python"), case, {})
    with pytest.raises(ValueError, match=message):
        in_cpp(driver, root / "libtorch", case, {})


def test_python_keeps_names_ties_and_the_shape_of_the_call(two_heads):
    model, loaded = two_heads[0], load(two_heads[1] / "python")
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert loaded.get_parameter("blocks.0.0.weight") is loaded.get_parameter("blocks.2.0.weight")
    assert [(name, x.requires_grad) for name, x in loaded.named_parameters()] == [
        (name, x.requires_grad) for name, x in model.named_parameters()
    ]
    x, extra = model.inputs(8)
    result = loaded.eval()(extra=extra, x=x.t().contiguous().t())
    assert torch.equal(result["scores"], loaded(x, extra, 0.5)["scores"])
    assert result["more"][2:] == (8, None)
    with pytest.raises(TypeError, match=r"exported with scale=0\.5"):
        loaded(x, extra, scale=2.0)
    with pytest.raises(TypeError, match=r"needs a tensor for `extra\['offset'\]`"):
        loaded(x)


def test_python_refuses_a_backward_pass_that_would_be_wrong(two_heads):
    loaded, inputs = load(two_heads[1] / "python"), TwoHeads.inputs(8)
    loss = loaded(*inputs)["scores"].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass for each forward pass"):
        loss.backward()
    loss = loaded(*inputs)["scores"].sum()
    torch.optim.SGD(loaded.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_passes_in_flight_and_refilled_inputs(two_heads):
    gradients, batches = [], [TwoHeads.inputs(64) for _ in range(2)]
    for model in (TwoHeads(), load(two_heads[1] / "python")):
        model.load_state_dict(two_heads[0].state_dict())
        model.gain, model.shift = two_heads[0].gain, two_heads[0].shift
        torch.manual_seed(0)
        x, loss = torch.empty(64, 16), 0
        for data, extra in batches:
            loss += model(x.copy_(data), extra, 0.5)["scores"].square().sum()
        loss.backward()
        gradients.append(model.get_parameter("blocks.0.0.weight").grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_buffer_that_a_later_forward_pass_updates_is_recomputed_from_a_copy(tmp_path):
    def forward(self, x):
        self.count.add_(1)
        for _ in range(4):
            x = (self.linear(x) + self.count).sin()
        return x.sum()

    model, x = Around(forward), torch.randn(8192, 4)
    model.register_buffer("count", torch.zeros(()))
    loaded = load(export_both(model, tmp_path, x, budget="min") / "python")
    for each in (model, loaded):
        (each(x) + each(x)).backward()
    torch.testing.assert_close(loaded.linear.weight.grad, model.linear.weight.grad)


def test_weights_saved_in_cpp_load_in_python(two_heads, driver):
    folder, model = two_heads[1] / "libtorch", TwoHeads()
    run(driver, "module_weights", folder)
    state = load_file(folder / "changed.safetensors")
    model.load_state_dict(state)
    assert torch.equal(state["blocks.0.0.weight"], state["blocks.2.0.weight"])
    assert not torch.equal(model.head.weight, two_heads[0].head.weight)


def test_cpp_refuses_misuse(two_heads, driver):
    assert run(driver, "module_misuse", two_heads[1] / "libtorch") == "passed\n"


def test_resnet(tmp_path, driver):
    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=4).to(memory_format=torch.channels_last)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 4)
    images = torch.randn(18, 3, 64, 64)
    export_both(model, tmp_path, images, budget="92%")
    for batch_size in (18, 16, 15, 1):  # PyTorch picks among convolutions at 16
        require_as_eager(model, tmp_path, driver, Case((images[:batch_size],)))


def test_more_threads_than_were_planned_for_keep_to_the_budget(tmp_path, driver, monkeypatch):
    """A convolution's backward takes a buffer for each thread."""
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(32, 64, 8, 8)
    export_both(nn.Sequential(model, nn.AdaptiveAvgPool2d(1)), tmp_path, x, budget="min")
    monkeypatch.setenv("DRIVER_THREADS", "16")
    torch.set_num_threads(16)
    with pytest.warns(UserWarning, match="planned for 1 threads"):
        python = in_python(load(tmp_path / "python"), Case((x,)), seeds := {})
    assert torch.get_num_threads() == 16
    for found in (python, in_cpp(driver, tmp_path / "libtorch", Case((x,)), seeds)):
        assert found["peak"] <= program(tmp_path / "python")["budget_bytes"]


def test_gpt2_as_it_is_called_returns_its_loss_and_logits(tmp_path, driver, caplog):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=2048)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(2048, (4, 128))
    export_both(model, tmp_path, tokens, {"labels": tokens}, budget="60%")
    assert "None in place of the model's DynamicCache" in caplog.text
    assert not model.training
    case = Case((tokens,), {"labels": tokens}, used=(0,))
    peak_bytes = require_as_eager(model, tmp_path, driver, case)
    assert program(tmp_path / "python")["budget_bytes"] <= 0.62 * peak_bytes

    result = load(tmp_path / "python")(input_ids=tokens, labels=tokens)
    assert result.loss is result["loss"] is result[0]
    with pytest.raises(RuntimeError, match="gradients only from its scalar output"):
        result.logits.sum().backward()
    with pytest.raises(ValueError, match="gradients only from its scalar output"):
        in_cpp(driver, tmp_path / "libtorch", case, {1: torch.ones(4, 128, 2048)})


def test_message_passing_in_chunks_of_edges(tmp_path, driver):
    def loss(self, x, edges):
        nodes, targets = self.embed(x), edges[1][:, None].expand(-1, 32)
        messages = self.message(nodes[edges[0]]).tanh()
        nodes = nodes.index_add(0, edges[1], messages / 100)
        return nodes.scatter_reduce(0, targets, messages, "mean", include_self=False).square().sum()

    model = Around(loss, embed=nn.Linear(3, 32), message=nn.Linear(32, 32))
    inputs = torch.randn(256, 3), torch.randint(256, (2, 32768))
    export_both(model, tmp_path, inputs, budget="min")
    peak_bytes = require_as_eager(model, tmp_path, driver, Case(inputs, used=(0,)))
    assert program(tmp_path / "python")["budget_bytes"] < 0.25 * peak_bytes


def test_llama_in_chunks_takes_any_mask(tmp_path, driver):
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = Around(
        lambda self, tokens, mask: self.lm(tokens, attention_mask=mask, labels=tokens).loss,
        lm=transformers.LlamaForCausalLM(config),
    )
    tokens, mask = torch.randint(4096, (8, 64)), torch.ones(8, 64, dtype=torch.long)
    export_both(model, tmp_path, (tokens, mask), budget="min")
    assert program(tmp_path / "python")["budget_bytes"] < tokens.numel() * 4096 * 4 / 2
    require_as_eager(model, tmp_path, driver, Case((tokens, mask)))
    mask[0, 40:] = 0
    for batch_size in (5, 1):
        require_as_eager(model, tmp_path, driver, Case((tokens[:batch_size], mask[:batch_size])))


def test_layers_that_would_fix_the_batch_size(tmp_path, driver):
    def forward(self, x):
        images = self.norm(functional.interpolate(x, scale_factor=2, mode="bilinear"))
        sequence = self.lstm(functional.pad(images, (1, 1)).mean(dim=1))[0]
        return self.cell(sequence[:, -1])

    layers = {"lstm": nn.LSTM(6, 4, batch_first=True), "cell": nn.GRUCell(4, 4)}
    model, x = Around(forward, norm=nn.GroupNorm(2, 4), **layers), torch.randn(24, 2, 2, 4)
    export_both(model, tmp_path, x.permute(0, 3, 1, 2), budget="min")
    assert program(tmp_path / "python")["gaps"] == []
    require_as_eager(model, tmp_path, driver, Case((x[:7].permute(0, 3, 1, 2),)))


def test_the_batch_along_another_dimension_and_an_input_that_only_looks_batched(tmp_path, driver):
    pair = collections.namedtuple("Pair", "mixed total")
    model = Around(lambda self, x, mix: pair(y := self.linear(x) @ mix.T, y.sum()))
    x, mix = torch.randn(3, 4, 4), torch.randn(4, 4)
    with torch.autocast("cpu"):
        export_both(model, tmp_path, (x, mix), budget="min", batch_dim=1)
        assert load(tmp_path / "python")(x[:, :2], mix).total == model(x[:, :2], mix).total
    found = in_cpp(driver, tmp_path / "libtorch", Case((x[:, :3], mix)), {})
    assert (found["output.0"].shape, found["output.0"].dtype) == ((3, 3, 4), torch.bfloat16)


def test_an_input_with_gaps_is_copied_inside_the_budget_and_may_be_written_to(tmp_path):
    model, wide = Around(lambda self, x: self.linear(x.relu_()).sum()), torch.randn(16384, 8)
    export_both(model, tmp_path, wide[:, :4], budget="min")
    found = in_python(loaded := load(tmp_path / "python"), Case((wide[:, :4],)), {})
    assert wide[:, :4].nbytes < found["peak"] <= program(tmp_path / "python")["budget_bytes"]
    assert wide[:, :4].min() < 0
    loaded(wide[:, :4])
    assert wide[:, :4].min() == 0


def test_eval_mode_keeps_its_forward_pass_if_only_that_fits(tmp_path, driver):
    def forward(self, x):
        y = self.linear(x)
        return y.sum() if self.training else y.cumsum(0).sin().cumsum(0).sin().sum()

    model, x = Around(forward), torch.randn(16384, 4)
    export_both(model, tmp_path, x, budget=int(2.5 * x.nbytes))
    require_as_eager(model, tmp_path, driver, Case((x,), train=False, grad=False), exact=True)
    with pytest.raises(ValueError, match="only the forward pass fits"):
        load(tmp_path / "python").eval()(x)
    with pytest.raises(ValueError, match="only the forward pass fits"):
        in_cpp(driver, tmp_path / "libtorch", Case((x,), train=False), {})


def test_an_export_of_version_1_still_opens(driver):
    folder, model = Path(__file__).with_name("version_1"), TinyLanguageModel()
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    tokens = load_file(folder / "example.safetensors")["tokens"]
    for case in (Case((tokens,)), Case((tokens[:1],), used=(0,), train=False)):
        model.zero_grad()
        eager = in_python(model, case, seeds := {})
        found = in_cpp(driver, folder, case, seeds)
        assert found.pop("peak") <= program(folder)["budget_bytes"]
        torch.testing.assert_close(found, {k: x for k, x in eager.items() if k != "peak"})

    with pytest.raises(ValueError, match="take another branch"):
        in_cpp(driver, folder, Case((-tokens,)), {})
    with pytest.raises(ValueError, match=r"raised by aten::embedding in `embedding` at networks"):
        in_cpp(driver, folder, Case((tokens + 512,)), {})
