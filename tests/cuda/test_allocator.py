"""The budget holds with the blocks that the allocator hands out, under each of its settings."""

import contextlib
import gc
import os
import random
import subprocess
import sys

import mockgpu
import pytest
import torch
from torch import nn

import autoremat
from autoremat.compat._allocator import cuda_settings, keep_large_blocks_whole
from autoremat.cost.rounding import rounding_on
from autoremat.peak import measure_peak_bytes

MIB = 1 << 20
DEFAULTS = "expandable_segments:False"  # any new settings reset the others
SETTINGS = [DEFAULTS, "roundup_power2_divisions:[4:8,16:2,>:4]", "max_split_size_mb:21"]


@contextlib.contextmanager
def allocating_with(settings):
    gc.collect()
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings(settings)
    try:
        with mockgpu.shapes_only():
            yield
    finally:
        torch._C._accelerator_setAllocatorSettings(DEFAULTS)
        torch.cuda.empty_cache()


class Deep(nn.Sequential):
    def __init__(self, count, width):
        super().__init__(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)))

    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_block_lies_between_the_predicted_least_and_most(settings):
    chance, held = random.Random(0), []
    with allocating_with(settings):
        rounding = rounding_on(torch.device("cuda", 0))
        for _ in range(400):
            nbytes, before = int(2 ** chance.uniform(4, 26)), torch.cuda.memory_allocated()
            held.append(torch.empty(nbytes, dtype=torch.uint8))
            least_bytes = rounding.requested_bytes(nbytes)
            taken_bytes = torch.cuda.memory_allocated() - before
            assert least_bytes <= taken_bytes <= rounding.largest_bytes(least_bytes)
            if len(held) > 10:
                del held[chance.randrange(len(held))]


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_budget_holds_with_blocks_that_are_too_large(settings):
    """3,380 rows take 13.2 MiB and get a block of 14. The others leave larger ones in the cache."""
    with allocating_with(settings):
        model = autoremat.optimize(Deep(12, 1024), "420MiB", exact=True)
        for rows in (3380, 8000, 5500, 3380):
            x = torch.empty(rows, 1024)
            model.zero_grad()
            assert measure_peak_bytes(lambda x=x: model(x).backward(), "cuda") <= 420 * MIB


@pytest.mark.mock
def test_auto_trains_with_adam_accumulation_and_changing_sizes_on_a_full_device(monkeypatch):
    chance = random.Random(0)
    with allocating_with(DEFAULTS):
        monkeypatch.setenv("MOCK_MIB", str(torch.cuda.memory_reserved() // MIB + 3000))
        model = autoremat.optimize(Deep(16, 2048), "auto")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for rows in (16384, *(chance.randrange(9000, 16384) for _ in range(10))):
            for _ in range(2):
                model(torch.empty(rows, 2048)).backward()
            optimizer.step()
            optimizer.zero_grad()
        plan = autoremat.get_plan(model)
        assert cuda_settings()["max_split_size"] >= 128 * MIB
        autoremat.restore(model)
        assert cuda_settings()["PYTORCH_CUDA_ALLOC_CONF"] == DEFAULTS
    assert 1000 * MIB < plan.budget_bytes < plan.baseline_peak_bytes


@pytest.mark.mock
def test_limiting_splits_leaves_a_tensor_in_a_large_split_segment_alone(monkeypatch):
    def empty(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8)

    with allocating_with(DEFAULTS):
        empty(6000)
        freed, weight = empty(3000), empty(2999)
        del freed
        keep_large_blocks_whole()
        reserved_bytes = torch.cuda.memory_reserved()
        monkeypatch.setenv("MOCK_MIB", str(reserved_bytes // MIB + 100))
        reusing = empty(2500)
        assert torch.cuda.memory_reserved() == reserved_bytes
        assert weight.data_ptr() == reusing.data_ptr() + 3000 * MIB


ATTENTION = """
import autoremat, torch, torch.nn.functional as F
x = torch.zeros(8, 4, 1024, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
mask = x.new_zeros(8, 1, 1, 1024)
plan = autoremat.analyze(lambda x: F.scaled_dot_product_attention(x, x, x, mask).sum(), "min", (x,))
"""


def test_workspace_is_not_zero_where_the_allocator_tells_nothing(tmp_path):
    script, native = tmp_path / "attention.py", {}
    script.write_text(ATTENTION + "print(plan.peak_bytes)")
    with mockgpu.shapes_only():
        exec(ATTENTION, native)
    printed = subprocess.check_output(
        [sys.executable, "-m", "mockgpu", "--shapes-only", script],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    )
    assert native["plan"].peak_bytes <= int(printed) <= 2 * native["plan"].peak_bytes
