"""One rank of a job under torchrun. Each scenario compares a planned run with an unplanned one."""

import contextlib
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fuzz.forcing import in_segments, ran_in_segments
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from trainers import llama

import autoremat
from autoremat.peak import measure_peak_bytes

WIDTH, VOCABULARY = 32, 64


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1))
        self.down, self.norm = nn.Linear(4 * WIDTH, WIDTH), norm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.down(self.mlp(x)))


class Model(nn.Module):
    def __init__(self, norm=nn.LayerNorm, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(norm) for _ in range(5)))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.spare = nn.Linear(WIDTH, WIDTH) if spare else None

    def forward(self, ids):
        logits = self.head(self.blocks(self.embedding(ids)))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.flatten())


class SharedNorm(nn.LayerNorm):
    """Centres on the mean over all ranks, as SyncBatchNorm does on GPUs."""

    def forward(self, x):
        return super().forward(x - all_reduce(x.mean((0, 1))) / 2).tanh()


def half(model):
    return autoremat.optimize(model, "50%", exact=True)


def replicate(model, **options):
    """DDP replaces its buckets at the second step. The profiler misses frees of unseen blocks."""
    made = []
    measure_peak_bytes(lambda: made.append(DistributedDataParallel(model, **options)))
    return made[0]


def shard(model, blocks=None, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*(model.blocks if blocks is None else blocks), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, step=None, accumulate=None):
    """Three steps, at lengths that differ between ranks and between steps."""
    torch.manual_seed(1 + dist.get_rank())
    step, peaks, gradients = step or model, [], []
    for index, length in enumerate([(256, 256, 200), (160, 130, 160)][dist.get_rank()]):
        ids = torch.randint(VOCABULARY, (8, length))
        held_back = accumulate and index == 1
        with accumulate(model) if held_back else contextlib.nullcontext():
            peaks.append(measure_peak_bytes(lambda: step(ids).backward()))  # noqa: B023
        if not held_back:
            gradients.append([local(p.grad) for p in model.parameters()])
            model.zero_grad()
    return peaks, gradients


def local(gradient):
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient


def compare(eager, planned, step=None, **options):
    eager_peaks, expected = train(eager, **options)
    peaks, gradients = train(planned, step, **options)
    plan = autoremat.get_plan(step or planned)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert max(peaks) <= plan.budget_bytes <= 0.51 * max(eager_peaks), (peaks, eager_peaks)


def fsdp_runs_its_blocks_in_segments():
    planned = autoremat.optimize(shard(Model()), "50%")
    eager_peaks, expected = train(shard(Model()))
    with in_segments():
        peaks, gradients = train(planned)
    assert ran_in_segments(planned)
    torch.testing.assert_close(gradients, expected)
    assert max(peaks) <= autoremat.get_plan(planned).budget_bytes <= 0.51 * max(eager_peaks)


class WithLogits(Model):
    def forward(self, ids):
        logits = self.head(self.blocks(self.embedding(ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits


def fsdp_runs_in_segments_though_it_hooks_the_returned_logits():
    eager, planned = shard(WithLogits()), autoremat.optimize(shard(WithLogits()), "60%")
    _, expected = train(eager, lambda ids: eager(ids)[0])
    with in_segments():
        peaks, gradients = train(planned, lambda ids: planned(ids)[0])
    assert ran_in_segments(planned)
    torch.testing.assert_close(gradients, expected)
    assert max(peaks) <= autoremat.get_plan(planned).budget_bytes


def ddp_around_an_optimized_model():
    compare(replicate(Model()), replicate(half(Model())))


def ddp_optimized_after_wrapping_with_no_sync():
    eager, planned = replicate(Model()), half(replicate(Model()))
    compare(eager, planned, accumulate=DistributedDataParallel.no_sync)


def ddp_with_unused_parameters():
    models = (Model(spare=True) for _ in range(2))
    eager, planned = (replicate(m, find_unused_parameters=True) for m in models)
    compare(eager, half(planned))


def ddp_inside_an_optimized_function():
    planned = replicate(Model())
    compare(replicate(Model()), planned, half(lambda ids: planned(ids)))


def ddp_with_collectives_in_the_model():
    eager, planned = (replicate(Model(SharedNorm)) for _ in range(2))
    autoremat.optimize(planned, ["25%", "50%"][dist.get_rank()])
    compare(eager, planned)


def ddp_reduces_during_backward():
    model, progress = half(replicate(Model(), bucket_cap_mb=0.01)), []

    def reduce(_, bucket):
        progress.append(autoremat.get_stats(model).ops_recomputed)
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, reduce)
    for _ in range(2):  # the first step has a single bucket
        progress.clear()
        model(torch.randint(VOCABULARY, (8, 256))).backward()
    assert len(set(progress)) >= 3


def ddp_buckets_count_in_a_total():
    def others_bytes(distribute):
        model = autoremat.optimize(Model(), "4GiB total")
        wrapper = distribute(model)
        wrapper(torch.randint(VOCABULARY, (2, 8))).backward()
        return autoremat.get_plan(model).footprint.other_bytes

    gradient_bytes = sum(weight.nbytes for weight in Model().parameters())
    alone_bytes = others_bytes(lambda model: model)
    assert others_bytes(replicate) - alone_bytes == pytest.approx(gradient_bytes, rel=0.05)


def fsdp_around_an_optimized_model():
    compare(shard(Model()), shard(half(Model())))


def fsdp_optimized_after_sharding_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    eager, planned = (shard(Model(), mp_policy=policy) for _ in range(2))
    compare(eager, half(planned))


def fsdp_with_nested_units_and_no_sync():
    @contextlib.contextmanager
    def no_sync(model):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    def nested(model):
        units = [part for block in model.blocks for part in (block.down, block)]
        return shard(model, [model.embedding, *units], reshard_after_forward=True)

    compare(nested(Model()), half(nested(Model())), accumulate=no_sync)


def fsdp_inside_an_optimized_function():
    planned = shard(Model())
    compare(shard(Model()), planned, half(lambda ids: planned(ids)))


def heavy():
    model = Model()
    for block in model.blocks:
        block.mlp[0], block.down = nn.Linear(WIDTH, 4096), nn.Linear(4096, WIDTH)
    return shard(model)


def fsdp_counts_gathered_weights():
    model, ids = autoremat.optimize(heavy(), "min"), torch.randint(VOCABULARY, (1, 4))
    for _ in range(2):
        model.zero_grad()
        peak_bytes = measure_peak_bytes(lambda: model(ids).backward())
        assert peak_bytes <= autoremat.get_plan(model).budget_bytes <= 2 * peak_bytes


def fsdp_evaluates_inside_the_budget():
    def refused():
        with pytest.raises(autoremat.BudgetError, match="without gradients"):
            planned(ids.repeat(256, 1))

    eager, ids = heavy().eval(), torch.randint(VOCABULARY, (1, 4))
    with torch.no_grad():
        budget_bytes = 2 * measure_peak_bytes(lambda: eager(ids))
        planned = autoremat.optimize(heavy().eval(), budget_bytes, exact=True)
        assert measure_peak_bytes(refused) <= budget_bytes
        assert torch.equal(planned(ids), eager(ids))


def stays_under_its_logits(distribute):
    """With the one line, for the stock call of a Hugging Face model."""
    ids = torch.randint(8192, (2, 256), generator=torch.Generator().manual_seed(dist.get_rank()))
    logits_bytes = 4 * 8192 * ids.numel()

    def run(model):
        peaks = []
        for _ in range(2):
            model.zero_grad()
            peaks.append(measure_peak_bytes(lambda: model(ids, labels=ids).loss.backward()))
        return [local(p.grad) for p in model.parameters()], max(peaks)

    expected, _ = run(distribute(llama(words=8192)))
    budget = 3 * logits_bytes // 4
    gradients, peak_bytes = run(distribute(autoremat.optimize(llama(words=8192), budget)))
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)
    assert peak_bytes <= budget


def ddp_stays_under_its_logits():
    stays_under_its_logits(replicate)


def fsdp_stays_under_its_logits():
    stays_under_its_logits(lambda model: shard(model, model.model.layers))


def fsdp_with_a_sharded_head_stays_under_its_logits():
    stays_under_its_logits(lambda model: shard(model, [*model.model.layers, model.lm_head]))


def fsdp_refuses_example_inputs():
    with pytest.raises(ValueError, match="Leave them out"):
        autoremat.optimize(shard(Model()), "50%", torch.randint(VOCABULARY, (8, 64)))


SCENARIOS = {name: f for name, f in list(globals().items()) if name.startswith(("ddp_", "fsdp_"))}


def run_scenarios(folder):
    failures = {}
    for name, scenario in SCENARIOS.items():
        try:
            scenario()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))


def overflow_on_rank_one():
    model = replicate(autoremat.optimize(Model(), "2MiB", exact=True))
    model(torch.randint(VOCABULARY, (8, [16, 1024][dist.get_rank()]))).backward()


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    run_scenarios(sys.argv[1]) if len(sys.argv) > 1 else overflow_on_rank_one()
    dist.destroy_process_group()
