"""What only a real card can show. On the mock these run as a rehearsal, and prove less."""

import copy
import functools

import mockgpu
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from against_eager import assert_same, observe
from torch import nn
from torch.distributed.fsdp import fully_shard

import autoremat
from autoremat.offload import host
from autoremat.offload.transfers import Link

pytestmark = pytest.mark.card


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


def train(model, budget, *inputs, rounding=0.0, values=True, context=None, **options):
    """Hold three steps to eager and to the budget, the one that plans included."""
    step = functools.partial(observe, **({"context": context} if context else {}))
    planned = autoremat.optimize(copy.deepcopy(model), budget, exact=not rounding, **options)
    for _ in range(3):
        eager, ours = step(model, *inputs), step(planned, *inputs)
        assert ours.peak_bytes <= autoremat.get_plan(planned).budget_bytes < eager.peak_bytes
        if values:
            assert_same(ours, eager, rounding)
    return autoremat.get_plan(planned)


class Head(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        return F.cross_entropy(logits.float(), labels) + 0.1 * entropy.mean()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(50_257, torch.float32), (128_256, torch.bfloat16)]
)
def test_kernels_that_overwrite_their_input_at_a_large_vocabulary(vocabulary, dtype, chunked):
    """CUDA's softmax has other kernels for long rows, and for rows that are not aligned."""
    rows = 128 if mockgpu.ACTIVE else 2048
    x, labels = torch.randn(rows, 16, dtype=dtype), torch.randint(vocabulary, (rows,))
    rounding = {torch.float32: 1e-4, torch.bfloat16: 2e-2}[dtype] if chunked else 0.0
    train(Head(16, vocabulary, dtype=dtype), "min", x, labels, rounding=rounding)


@pytest.mark.parametrize("benchmark", [False, True])
def test_cudnns_workspace_is_inside_the_budget(benchmark):
    sides = 32 if mockgpu.ACTIVE else 128
    blocks = (
        nn.Sequential(nn.Conv2d(32, 32, size, padding="same"), nn.GELU()) for size in (3, 5, 7) * 4
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=True):
        train(Net(*blocks), "70%", torch.randn(16, 32, sides, sides), rounding=5e-3)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=2, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def test_tritons_kernels_give_eagers_values():
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)
    checks = {"rounding": 3e-2, "values": not mockgpu.ACTIVE, "context": autocast}
    plan = train(Language(), "50%", torch.randint(4096, (8, 256)), compile=True, **checks)
    assert "fused" in plan.code


@pytest.mark.parametrize("slow", ["copies", "kernels"])
def test_offload_is_right_whichever_stream_lags(slow, capture, monkeypatch):
    copy_aside = host.Parcel._copy

    def lagging(parcel, *args, **kwargs):
        stream = host._side_stream(parcel._device) if slow == "copies" else None
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # cycles
        copy_aside(parcel, *args, **kwargs)

    monkeypatch.setattr(host.Parcel, "_copy", lagging)
    monkeypatch.setattr("autoremat.planning.scheduler.link_to_host", lambda _: Link(1e13, 1 << 30))
    model = Net(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
    plan = train(model, "60%", torch.randn(8192, 256), offload=True)
    assert any("pinned host memory" in note for note in plan.notes)


class Recurrent(nn.ModuleList):
    def forward(self, x):
        for rnn in self:
            x = rnn(x)[0]
        return x.square().mean()


def test_rnn_dropout_has_eagers_masks():
    """Seeding makes cuDNN's own dropout state anew, so both models draw the same masks."""
    model = Recurrent(nn.LSTM(128, 128, 2, dropout=0.3) for _ in range(6))
    planned, x = autoremat.optimize(copy.deepcopy(model), "min"), torch.randn(100, 64, 128)
    for rnn in planned:
        rnn.flatten_parameters()
    for _ in range(3):
        eager, ours = observe(model, x), observe(planned, x)
        if not mockgpu.ACTIVE:
            assert_same(ours, eager, rounding=1e-5)
    assert ours.peak_bytes <= autoremat.get_plan(planned).budget_bytes


@pytest.fixture
def one_rank(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "gloo" if mockgpu.ACTIVE else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    for block in model:
        fully_shard(block)
    return fully_shard(model)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "wrap", [nn.parallel.DistributedDataParallel, sharded], ids=["DDP", "FSDP2"]
)
def test_one_rank_of_a_process_group(wrap):
    model = Net(*(nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout()) for _ in range(8)))
    planned, x = (
        autoremat.optimize(copy.deepcopy(model), "min", exact=True),
        torch.randn(16384, 128),
    )
    wrapped = wrap(planned)
    for _ in range(3):
        eager, ours = observe(model, x), observe(wrapped, x)
        assert ours.peak_bytes <= autoremat.get_plan(planned).budget_bytes
        found = [x.to_local() if hasattr(x, "to_local") else x for x in ours.gradients.values()]
        torch.testing.assert_close([ours.loss, *found], [eager.loss, *eager.gradients.values()])
