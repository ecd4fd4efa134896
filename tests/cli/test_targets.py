import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import autoremat
from autoremat.capture.weightless import weights_up_to
from autoremat.cli.hubs import HUBS
from autoremat.cli.inputs import Spec, parse_spec
from autoremat.peak import measure_peak_bytes

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 2048,
}


def write_config(config):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "target",
    ["nets:build", "./nets.py:with_keywords", "nets.py:bare -i 256x32", "nets.py:Net -i x=256,32"],
)
def test_factories(shell, target):
    assert "256x32:float32" in shell.json(f"plan {target} -b 1GB")["notes"][0]


def test_a_factory_may_return_a_function(shell):
    plan = shell.json("plan nets.py:function -b 60% -o plan.json")
    assert plan["peak_bytes"] <= 0.6 * plan["baseline_peak_bytes"]
    function, inputs = runpy.run_path("nets.py")["function"]()
    autoremat.optimize(function, "plan.json", inputs)

    found = shell.json("verify nets.py:function -b 60% --steps 1 --dtype float64")
    assert found["ok"]
    assert found["peak_bytes"] <= 0.62 * found["baseline_peak_bytes"]
    assert found["baseline_peak_bytes"] == pytest.approx(2 * plan["baseline_peak_bytes"], rel=0.1)
    assert len(shell.json("sweep nets.py:function --points 3")["points"]) > 1
    assert "owns its weights" in shell.error("export nets.py:function -b 60% -o folder")


def test_a_function_needs_no_memory_for_weights(shell):
    plan = shell.json("plan nets.py:enormous_function -b 1TB --device H100")
    assert plan["weight_bytes"] > 64 << 30


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("8x3x224x224", Spec(None, (8, 3, 224, 224))),
        ("(8, 3)", Spec(None, (8, 3))),
        ("[8,3]:bf16", Spec(None, (8, 3), torch.bfloat16)),
        ("8 X 3 : FP16", Spec(None, (8, 3), torch.float16)),
        ("(8,):torch.long", Spec(None, (8,), torch.int64)),
        ("t=()", Spec("t", ())),
        ("labels=8:int64:1000", Spec("labels", (8,), torch.int64, 1000)),
    ],
)
def test_inputs_as_people_type_them(text, spec):
    assert parse_spec(text) == spec


def test_made_up_data_is_valid():
    assert parse_spec("attention_mask=2x9").tensor(torch.float16).all()
    assert parse_spec("input_ids=2x9").tensor(torch.float16).dtype == torch.int64
    assert parse_spec("2x9").tensor(torch.float16).dtype == torch.float16
    assert parse_spec("999:long:7").tensor(torch.float16).unique().tolist() == list(range(7))


def test_a_hugging_face_model_is_planned_as_the_one_line_runs_it(shell):
    transformers = pytest.importorskip("transformers")
    write_config(TINY_LLAMA)
    plan = shell.json("plan hf:model -i 4x128 -b 50% -o plan.json")
    assert plan["peak_bytes"] < 2 * 4 * 128 * 2048 * 4  # the logits and their gradient
    assert "model.layers.1.mlp.up_proj" in {op["module"] for op in plan["problem"]["ops"]}
    assert all(
        op["module"].startswith(("model", "lm_head")) or not op["module"]
        for op in plan["problem"]["ops"]
    )
    config = transformers.AutoConfig.from_pretrained("model")
    model = autoremat.optimize(transformers.LlamaForCausalLM(config), "plan.json")
    assert step_peak_bytes(model, rows=4) == pytest.approx(plan["peak_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("model_type", "architecture", "main", "labels_shape"),
    [
        ("bert", "BertForSequenceClassification", Spec(None, (2, 8)), (2,)),
        ("bert", "BertForTokenClassification", Spec(None, (2, 8)), (2, 8)),
        ("videomae", "VideoMAEForVideoClassification", Spec(None, (2, 16, 3, 224, 224)), (2,)),
    ],
)
@pytest.mark.usefixtures("shell")
def test_labels_suit_the_models_task(model_type, architecture, main, labels_shape):
    """The task was read from the class name, and a video got a label for each frame."""
    pytest.importorskip("transformers")
    write_config({"model_type": model_type, "architectures": [architecture]})
    with weights_up_to(0):
        _, specs = HUBS["hf"]("model", [main], None, False)
    assert {spec.name: spec.shape for spec in specs}["labels"] == labels_shape


def step_peak_bytes(model, rows):
    ids = torch.randint(2048, (rows, 128))
    return measure_peak_bytes(lambda: model(ids, labels=ids, use_cache=False).loss.backward())


@pytest.mark.parametrize("exact", [False, True])
def test_the_largest_batch_is_one_that_the_stock_call_fits(shell, exact):
    """It was planned with the loss alone returned, and was many times too large."""
    transformers = pytest.importorskip("transformers")
    write_config(TINY_LLAMA | {"num_hidden_layers": 1})
    budget = 16 << 20 if exact else 2 << 20
    found = shell.json(f"max-batch-size hf:model -i 4x128 -b {budget}B {'--exact' * exact}")
    config = transformers.AutoConfig.from_pretrained("model")
    model = autoremat.optimize(transformers.LlamaForCausalLM(config), budget, exact=exact)
    assert step_peak_bytes(model, found["batch_size"]) <= budget
    with pytest.raises(autoremat.BudgetError):
        step_peak_bytes(model, 2 * found["batch_size"])


@pytest.mark.parametrize(
    ("target", "weight_count"),
    [("torchvision:squeezenet1_1", 1_235_496), ("timm:resnet10t", 5_441_440)],
)
def test_vision_models(shell, target, weight_count):
    pytest.importorskip(target.partition(":")[0])
    plan = shell.json(f"plan {target} -b 90% --device a100 --dtype bf16")
    assert plan["notes"][0].startswith("Inputs: 8x3x")
    assert plan["trainable_bytes"] == pytest.approx(2 * weight_count, rel=0.01)


@pytest.mark.parametrize(
    ("config", "inputs", "measured_mib"),
    [
        ({"model_type": "gpt2"}, "16x1024", 22_156 + 1_571),  # and the logits, left out of that run
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
            "64x512",
            12_852,
        ),
    ],
)
def test_estimates_agree_with_peaks_measured_on_an_h100(shell, config, inputs, measured_mib):
    """The CPU's attention, dropout and autocast would each be off by 15% or more."""
    pytest.importorskip("transformers")
    write_config(config)
    plan = shell.json(f"plan hf:model -i {inputs} -b 1TB --device H100 --autocast bf16")
    assert (plan["device"], plan["measured"]) == ("H100", False)
    assert plan["baseline_peak_bytes"] == pytest.approx(measured_mib << 20, rel=0.03)


def test_the_cpus_own_kernels_are_back_afterwards():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.ones(4, 8)
    plans = [autoremat.analyze(model, "1MB", x, device=name) for name in ("T4", "CPU")]
    fused = [any("native_dropout" in op.name for op in x.problem.ops) for x in plans]
    assert fused == [True, False]


def test_a_named_device_needs_no_memory_for_weights(shell):
    plan = shell.json("plan nets.py:enormous -b 1TB --device H100")
    assert plan["weight_bytes"] > 64 << 30


def test_auto_on_a_named_device_is_that_devices_memory(shell):
    small, large = (
        shell.json(f"plan nets.py:on_meta -b auto --device {x}") for x in ("T4", "H200")
    )
    assert 11 << 30 < small["budget_bytes"] < 16 * 10**9
    assert 105 << 30 < large["budget_bytes"] < 141 << 30


def test_a_recorded_step_is_planned_alike_without_data(shell):
    """The trial pass must neither run for real nor keep its fake tensors alive."""
    model, (x,) = runpy.run_path("nets.py")["untraceable"]()
    real, plans = autoremat.analyze(model, "min", x), []
    used_bytes = measure_peak_bytes(
        lambda: plans.append(autoremat.analyze(model, "min", x, device="CPU"))
    )
    assert plans[0].capture == "recorded"
    assert plans[0].baseline_peak_bytes == pytest.approx(real.baseline_peak_bytes, rel=0.05)
    assert plans[0].problem.reserved_bytes <= real.problem.reserved_bytes
    assert used_bytes < x.nbytes


def test_layer_drop_is_planned_with_every_layer():
    class Dropping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x if torch.rand([]) < 0.9 else layer(x)
            return x

    with torch.device("meta"):
        model, x = Dropping(*(nn.Linear(4, 4) for _ in range(5))), torch.ones(2, 4)
    plan = autoremat.analyze(model, "1MB", x)
    assert {op.module for op in plan.problem.ops} >= set("01234")


@pytest.mark.parametrize("rows", [256, 1 << 24])
def test_a_model_that_needs_its_data_is_planned_without_activations(shell, rows):
    model, plans = runpy.run_path("nets.py")["choosy"]()[0], []
    x = torch.empty(rows, 32, device="meta")
    used_bytes = measure_peak_bytes(
        lambda: plans.append(autoremat.analyze(model, "70%", (x,), device="H100"))
    )
    assert plans[0].capture == "recorded"
    assert used_bytes < min(plans[0].baseline_peak_bytes / 2, 1 << 20)


def test_a_routers_choices_are_made_up():
    class Routed(nn.ModuleList):
        def forward(self, x):
            choice = self[0](x)[:, :2].topk(1).indices[:, 0]
            chosen = choice.unique().tolist()
            return sum(self[1 + at](x[torch.where(choice == at)[0]]).sum() for at in chosen)

    with torch.device("meta"):
        model, x = Routed(nn.Linear(64, 64) for _ in range(3)), torch.empty(512, 64)
    plan = autoremat.analyze(model, "1GB", (x,), device="H100")
    assert {op.module for op in plan.problem.ops} >= set("012")


def test_the_job_decides_what_a_total_leaves(shell):
    pytest.importorskip("peft")
    write_config(TINY_LLAMA | {"num_hidden_layers": 1})
    line = "plan hf:model -i 4x128 --device A100:8GiB -b 1 GiB total"
    full = shell.json(f"{line} --optimizer adamw_torch --accumulation 4")["footprint"]
    assert full["state_bytes"] == 2 * full["held_gradient_bytes"] == 2 * full["update_bytes"] > 0
    lora = shell.json(f"{line} --optimizer SGD --lora 2")["footprint"]
    assert (lora["state_bytes"], lora["total_bytes"]) == (0, 1 << 30)
    assert lora["gradient_bytes"] == 4 * 2 * (4 * (32 + 32) + 3 * (32 + 64))
    shard = shell.json(f"{line} --fsdp 4")["footprint"]
    assert shard["state_bytes"] == full["state_bytes"] // 4
    assert shard["other_bytes"] > full["other_bytes"] + 4 * shard["weight_bytes"]  # gathered
    assert "Did you mean adamw?" in shell.error(f"{line} --optimizer adanw")


def test_the_longest_sequence_fits_and_one_more_token_is_refused(shell):
    Path("mlp.py").write_text("import torch\nbuild = torch.nn.Linear(32, 32)")
    found = shell.json("max-sequence-length mlp.py:build -i 4x8x32 -b 1MiB --device CPU")
    line = "plan mlp.py:build -i 4x{}x32 -b 1MiB --device CPU"
    shell.run(line.format(found["sequence_length"]))
    shell.run(line.format(found["sequence_length"] + 1), status=3)


def test_weights_that_are_left_out_stay_tied():
    with weights_up_to(0):
        first, second, shared = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        first.bias = second.bias = shared
    assert first.bias is second.bias
    assert first.bias.is_meta
    assert not first.running_mean.is_meta
    assert not nn.Linear(1, 1).weight.is_meta
