"""Stock models match eager bit for bit inside half its peak. `benchmarks.models` has every row."""

import pytest
import torch
from benchmarks import zoo
from benchmarks.models import Row

import autoremat
from autoremat.peak import measure_peak_bytes

NAMES = [
    "gpt2", "llama+mask", "bert+mask", "t5+checkpointing", "bart", "whisper+mask", "wav2vec2",
    "mixtral", "lora_llama+mask", *zoo.OTHERS,
]  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
def test_half_the_peak(name):
    row = Row.of(name)
    assert row.at_half and row.in_budget and row.equal, row
    assert abs(row.prediction_error) < 0.02, row


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loose_budget_is_no_larger_than_own_checkpointing(reentrant):
    workload, runs = zoo.load("llama"), []
    model = workload.model
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(3):
        model.zero_grad()
        runs.append((measure_peak_bytes(workload.step), [p.grad for p in model.parameters()]))
        if len(runs) == 1:
            autoremat.optimize(model, "1TiB")
    (eager_bytes, expected), _, (peak_bytes, gradients) = runs
    assert peak_bytes <= eager_bytes
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
