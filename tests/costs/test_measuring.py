"""What measuring gives to a kernel, and what it makes of a failure."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat.cost.costs import Costs
from autoremat.cost.kernel import Kernel
from autoremat.cost.measure import _seconds
from autoremat.cost.operands import Operands, accepts_made_up
from autoremat.ir.calls import Layout, leaves, map_operands
from autoremat.ir.operators import CONVOLUTIONS

CPU = torch.device("cpu")

# The operators of PyTorch's own samples that check their data, and so could trip an assert.
CHECKING = (
    "index", "gather", "scatter", "take", "_put", "masked_", "embedding", "nll", "entropy",
    "unpool", "max_pool2d", "ctc", "repeat_interleave", "segment", "lu_unpack", "multinomial",
    "bernoulli", "normal", "getitem", "nonzero", "searchsorted", "margin",
)  # fmt: skip


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def layout(x):
            if isinstance(x, torch.Generator):
                return None
            return Layout.of(x)._replace(offset=0) if isinstance(x, torch.Tensor) else x

        operands, named = map_operands(layout, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        if not func.is_view:
            outputs = (layout(x) if isinstance(x, torch.Tensor) else None for x in leaves(result))
            self.seen[Kernel(func, operands, tuple(named.items()), tuple(outputs))] = None
        return result


def kernel_of(action):
    with Kernels() as kernels:
        action()
    return [*kernels.seen][-1]


def on_a_gpu(kernel):
    def moved(x):
        return x._replace(device=torch.device("cuda", 0)) if type(x) is Layout else x

    return Kernel(kernel.func, *map_operands(moved, (kernel.args, kernel.kwargs, kernel.outputs)))


@pytest.mark.filterwarnings("ignore")
def test_no_kernel_that_would_run_on_a_gpu_rejects_its_made_up_operands():
    """A CPU raises an exception for the data on which a GPU asserts."""
    with torch.backends.__allow_nonbracketed_mutation():  # the import would lock all settings
        from torch.testing._internal.common_methods_invocations import op_db

    kernels = Kernels()
    for op in op_db:
        if any(word in op.name for word in CHECKING) and torch.float32 in op.dtypes:
            samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
            for sample in itertools.islice(samples, 8):
                if any(isinstance(x, torch.Tensor) and x.is_sparse for x in sample.args):
                    continue
                if sample.kwargs.get("sparse") or sample.kwargs.get("sparse_grad"):
                    continue
                with kernels:
                    result = op(sample.input, *sample.args, **sample.kwargs)
                    result = result[0] if isinstance(result, tuple | list) else result
                    if result.requires_grad:
                        result.backward(torch.ones_like(result))
    accepted = [kernel for kernel in kernels.seen if accepts_made_up(on_a_gpu(kernel))]
    for kernel, shared in itertools.product(accepted, (False, True)):
        args, kwargs = Operands(kernel, {}, shared).make()
        kernel.func(*args, **kwargs)
    aten, run = torch.ops.aten, {kernel.packet for kernel in accepted}
    assert run >= {aten.masked_scatter, aten.index_put, aten.nll_loss_backward}
    assert run.isdisjoint({aten._ctc_loss, aten.lu_unpack, aten.repeat_interleave})


def test_running_out_of_memory_gives_a_generous_guess_and_another_try(monkeypatch):
    x = torch.randn(128, 300)
    kernel, costs = kernel_of(lambda: x.T.softmax(-1)), Costs(CPU)

    def full(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Operands, "make", full)
        costs.measure([kernel], 1 << 30)
    assert (costs[kernel].guessed, costs[kernel].workspace_bytes) == (True, 2 * x.nbytes)
    costs.measure([kernel], 1 << 30)
    assert not costs[kernel].guessed
    assert x.nbytes <= costs[kernel].workspace_bytes < 1.2 * x.nbytes  # a contiguous copy


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(77),
        lambda: torch.ones(77).bernoulli_(0.3),
        lambda: torch.poisson(torch.ones(77), torch.Generator()),
        lambda: torch.native_dropout(torch.ones(77), 0.5, True),
    ],
)
def test_a_random_kernel_is_measured_without_a_draw_from_the_default_generator(draw):
    kernel, costs = kernel_of(draw), Costs(CPU)
    state = torch.get_rng_state()
    costs.measure([kernel], 1 << 30)
    assert not costs[kernel].guessed
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.Conv1d(8, 4, 5, groups=2),
        lambda: torch.nn.Conv2d(8, 4, 1),
        lambda: torch.nn.Conv2d(8, 4, 3, stride=2),
        lambda: torch.nn.Conv2d(8, 4, 3, dilation=2),
        lambda: torch.nn.Conv3d(8, 4, 3, padding=1),
        lambda: torch.nn.ConvTranspose2d(8, 4, 4, stride=2),
    ],
)
def test_a_convolutions_likely_workspace_errs_on_the_low_side(layer, dtype):
    """No library takes float64, so there it is most of the real one."""
    layer, costs = layer().to(dtype), Costs(CPU)
    x = torch.randn(1, 8, *[16] * len(layer.stride), dtype=dtype, requires_grad=True)
    with Kernels() as kernels:
        y = layer(x)
        y.backward(torch.ones_like(y))
    convolutions = [kernel for kernel in kernels.seen if kernel.packet in CONVOLUTIONS]
    costs.measure(convolutions, 1 << 30)
    unfolds = dtype == torch.float64 and layer.kernel_size[0] > 1
    assert len(convolutions) == 2
    for kernel in convolutions:
        real_bytes = costs[kernel].workspace_bytes
        assert unfolds * real_bytes / 3 <= costs.likely_bytes(kernel) <= real_bytes


def test_a_softmax_of_rows_that_is_too_large_to_measure_gets_no_workspace():
    """A plan runs it in place, so it may fit a budget in which its result cannot be made."""
    x, costs = torch.randn(128, 300), Costs(CPU)
    rows, columns = kernel_of(lambda: x.softmax(-1)), kernel_of(lambda: x.T.softmax(-1))
    costs.measure([rows, columns], x.nbytes, required=True)
    assert (costs[rows].workspace_bytes, costs[columns].workspace_bytes) == (0, 2 * x.nbytes)
    costs.measure([rows], 1 << 30)
    assert (costs[rows].guessed, costs[rows].workspace_bytes) == (False, 0)


def test_a_kernel_is_timed_once_for_all_models(monkeypatch):
    timings = []

    def timing(run, device):
        timings.append(_seconds(run, device))
        return timings[-1]

    monkeypatch.setattr("autoremat.cost.measure._seconds", timing)
    square = Layout.of(torch.empty(257, 257))
    kernel = Kernel(torch.ops.aten.mm.default, (square, square), (), (square,))
    for costs in (Costs(CPU), Costs(CPU)):
        costs.measure([kernel], 1 << 30)
        assert [costs[kernel].seconds] == timings


@pytest.mark.parametrize("name", ["linalg_ldl_solve", "linalg_lu_solve"])
def test_made_up_pivots_count_from_one(name):
    """With zeros, `ldl_solve` corrupts the heap on torch 2.11."""
    square, pivots = Layout.of(torch.empty(5, 5).T), Layout.of(torch.empty(5, dtype=torch.int32))
    kernel = Kernel(getattr(torch.ops.aten, name).default, (square, pivots, square), (), (square,))
    args, _ = Operands(kernel, {}, shared=True).make()
    assert args[1].tolist() == [1] * 5
