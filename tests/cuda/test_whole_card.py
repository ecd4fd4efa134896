"""Jobs that run out of memory on a card of 8 GiB train and evaluate under "auto"."""

import gc
import json
import random
from functools import partial

import mockgpu
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn, optim
from typer.testing import CliRunner

import autoremat
from autoremat.cli import app

pytestmark = pytest.mark.mock

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_hidden_layers": 2,
    "vocab_size": 32_000,
    "max_position_embeddings": 1 << 17,
    "use_cache": False,
}


@pytest.fixture(autouse=True)
def card(monkeypatch):
    release()
    monkeypatch.setenv("MOCK_MIB", str((torch.cuda.memory_reserved() >> 20) + 8192))
    with mockgpu.shapes_only():
        yield
    release()


def release():
    gc.collect()
    torch.cuda.empty_cache()


def language_loss(model, length, rows=16):
    ids = torch.zeros(rows, length, dtype=torch.long)
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=ids, labels=ids).loss


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)), language_loss


def lora():
    model = get_peft_model(llama()[0], LoraConfig(r=16, target_modules="all-linear"))
    return model, language_loss


def encoder():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.BertConfig(num_hidden_layers=3, max_position_embeddings=1024, **sizes)
    return transformers.BertForMaskedLM(config), partial(language_loss, rows=32)


def perceptron():
    """The caller computes the loss."""
    layers = (nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(10))
    model = nn.Sequential(*layers, nn.Linear(4096, 64))
    return model, lambda model, length: model(torch.empty(24 * length, 4096)).square().mean()


def convolutions():
    blocks = (
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.SiLU())
        for _ in range(8)
    )
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1))
    return model, lambda model, length: model(torch.empty(16, 64, 96, length)).square().mean()


LOOPS = {
    "adamw": (optim.AdamW, 1),
    "fused-adamw-accumulating": (partial(optim.AdamW, fused=True), 3),
    "sgd": (partial(optim.SGD, lr=0.1), 1),
    "momentum-accumulating": (partial(optim.SGD, lr=0.1, momentum=0.9), 2),
}
QUICK = {(perceptron, "fused-adamw-accumulating"), (perceptron, "sgd")}
MIXES = [
    pytest.param(build, loop, marks=[pytest.mark.slow] * ((build, loop) not in QUICK))
    for build in (llama, lora, encoder, perceptron, convolutions)
    for loop in LOOPS
]


def train(model, loss_of, loop, lengths):
    make, accumulation = LOOPS[loop]
    optimizer = make([weight for weight in model.parameters() if weight.requires_grad])
    for length in lengths:
        for _ in range(accumulation):
            loss_of(model, length).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(("build", "loop"), MIXES)
def test_a_job_that_runs_out_of_memory_trains_and_evaluates(build, loop):
    model, loss_of = build()
    with pytest.raises(torch.OutOfMemoryError):
        train(model, loss_of, loop, [1024, 1024])
    model.zero_grad()
    release()

    autoremat.optimize(model, "auto")
    lengths = [800, *random.Random(0).sample(range(500, 1024), 3), 1024, 900, 1024]
    optimizer = train(model, loss_of, loop, lengths)
    with torch.no_grad():
        loss_of(model.eval(), 1024)
    footprint = autoremat.get_plan(model).footprint
    assert footprint.optimizer == type(optimizer).__name__
    assert (footprint.state_bytes == 0) == (loop == "sgd")
    autoremat.restore(model)  # and with it the allocator's settings


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["adamw", "momentum-accumulating"])
def test_the_commands_largest_batch_runs_and_a_tenth_more_is_refused(loop, tmp_path):
    transformers.LlamaConfig(**LLAMA).save_pretrained(tmp_path)
    job = "adamw" if loop == "adamw" else "sgd-momentum --accumulation 2"
    line = f"max-batch-size hf:{tmp_path} -i 8x1024 --autocast bf16 --device A100:8GiB -b auto"
    with torch.device("cpu"):
        result = CliRunner().invoke(app, f"{line} --optimizer {job} --json".split())
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["batch_size"]

    model = autoremat.optimize(llama()[0], "auto")
    train(model, partial(language_loss, rows=rows), loop, [1024] * 3)
    release()
    with pytest.raises(autoremat.BudgetError):
        train(model, partial(language_loss, rows=int(1.1 * rows + 1)), loop, [1024] * 2)
