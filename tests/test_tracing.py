"""What a trace cannot vouch for is recorded, and a trace that fails leaves nothing behind."""

import copy
import logging
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from against_eager import check
from torch import nn

import autoremat
from autoremat.capture.graphs import interpret
from autoremat.capture.graphs.thread_state import Modes
from autoremat.planning.choose import Chooser


class Net(nn.Linear):
    def __init__(self, body):
        super().__init__(8, 8)
        self.body = body

    def forward(self, x):
        return self.body(super().forward(x)).float().square().mean()


def state():
    backends = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
    return Modes.now(), backends, list(warnings.filters), torch.is_inference_mode_enabled()


BLOCKS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "attention": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
}


def failing_inside(block):
    def body(y):
        with block():
            scale = torch.fft.rfft((y @ y.T).float()).abs().mean()
        return y * scale

    return body


@pytest.mark.parametrize("block", BLOCKS)
def test_failed_trace_leaves_its_with_blocks(block):
    model, x = Net(failing_inside(BLOCKS[block])), torch.randn(8, 8)
    check(Net(torch.sin), "1GiB", x)  # PyTorch's imports add warning filters
    before = state()
    plan, *_ = check(model, "1GiB", x)
    assert plan.capture == "recorded"
    assert state() == before


@pytest.mark.parametrize("block", BLOCKS)
def test_interrupted_trace_leaves_its_with_blocks(block, monkeypatch):
    def interrupt(func, _result):
        if func is torch.ops.aten.mm.default:
            raise KeyboardInterrupt

    check(Net(torch.sin), "1GiB", torch.randn(8, 8))
    monkeypatch.setattr(interpret, "_require_supported", interrupt)
    model, before = autoremat.optimize(Net(failing_inside(BLOCKS[block])), "1GiB"), state()
    with pytest.raises(KeyboardInterrupt):
        model(torch.randn(8, 8))
    assert state() == before


def test_trace_keeps_what_another_thread_does_meanwhile(monkeypatch):
    drawn, run_forward = [], interpret._Interpreter.run

    def other():
        drawn.append((torch.rand(()).item(), random.random()))
        warnings.filterwarnings("ignore", "from the other thread")

    def run(*args):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return run_forward(*args)

    monkeypatch.setattr(interpret._Interpreter, "run", run)
    autoremat.optimize(Net(torch.sin), "1GiB")(torch.ones(8, 8))
    assert any(rule[1] and rule[1].match("from the other thread") for rule in warnings.filters)
    other()
    assert all(len(set(stream)) == len(drawn) > 1 for stream in zip(*drawn, strict=True))


@torch.library.custom_op("tracing_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, gradient: gradient)


def test_extension_that_draws_is_replayed_with_its_draws():
    def body(y):
        for _ in range(8):
            y = noisy(y).tanh()
        return y

    plan, peak_bytes, eager_bytes = check(Net(body), "min", torch.randn(4096, 8))
    assert plan.capture == "traced"
    assert peak_bytes < 0.7 * eager_bytes


strength = 1.0
settings = {"strength": 1.0}


def reversal(backward):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.settings = settings
            return x.clone()

    Reversal.backward = staticmethod(backward)
    return Reversal.apply


def scaled(gradient):
    return gradient * strength


@torch.library.custom_op("tracing_tests::reversed", mutates_args=())
def reversed_op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reversed_op.register_fake(torch.empty_like)
reversed_op.register_autograd(lambda _, gradient: gradient * strength)

READERS = {
    "global": reversal(lambda _, gradient: gradient * strength),
    "helper": reversal(lambda _, gradient: scaled(gradient)),
    "context": reversal(lambda ctx, gradient: gradient * ctx.settings["strength"]),
    "operator": reversed_op,
}


@pytest.mark.parametrize("name", READERS)
def test_custom_backward_reads_python_state_when_eager_does(name):
    global strength
    eager, x = Net(lambda y: READERS[name](y)), torch.randn(4, 8)
    planned = autoremat.optimize(copy.deepcopy(eager), "1GiB")
    for model in (eager, planned):
        strength = settings["strength"] = 1.0
        loss = model(x)
        strength = settings["strength"] = 0.5
        loss.backward()
    assert torch.equal(planned.weight.grad, eager.weight.grad)


def test_pure_custom_backward_is_traced():
    apply = reversal(lambda _, gradient: -gradient.clamp(-1, 1))
    assert check(Net(lambda y: apply(y)), "1GiB", torch.randn(4, 8))[0].capture == "traced"


@pytest.mark.parametrize(
    "window",
    [
        lambda x: x.as_strided((4, 8), (8, 1), 3),
        lambda x: torch.as_strided(x[1:], (4, 8), (8, 1), storage_offset=3),
        lambda x: x.as_strided((4, 8), (8, 1)),
        lambda x: x[:4] * x.storage_offset(),
    ],
)
def test_offsets_count_from_the_start_of_an_inputs_storage(window):
    layer, data = nn.Linear(8, 8), torch.randn(20, 8)
    planned = autoremat.optimize(lambda x: layer(window(x)).square().mean(), "1GiB")
    for x in (data[5:15], data[:10], data[7:17]):
        assert torch.equal(planned(x), layer(window(x)).square().mean())


@pytest.mark.parametrize("where", [(Chooser, "choose"), (interpret._Interpreter, "run")])
def test_own_error_is_logged_and_the_step_recorded(where, monkeypatch, caplog):
    monkeypatch.setattr(*where, {}.pop)  # raises a KeyError or a TypeError in autoremat's frame
    plan, *_ = check(Net(torch.sin), "1GiB", torch.randn(4, 8))
    assert plan.capture == "recorded"
    assert "of its own" in plan.notes[0]
    assert any(record.levelno == logging.ERROR and record.exc_info for record in caplog.records)
    caplog.clear()


def printing(y):
    print("step")
    return y


def logging_a_message(y):
    logging.getLogger("model").info("step")
    return y


def breaking(y):
    torch._dynamo.graph_break()
    return y


REASONS = {
    "it branches on the values in a tensor": lambda y: y if y.sum() > 0 else -y,
    "as `.item()` does": lambda y: y * y.max().item(),
    "depends on the data": lambda y: y[y > 0],
    "NumPy": lambda y: y * np.tanh(y.detach().numpy()).sum(),
    "computes with NumPy": lambda y: y * np.sqrt(np.random.rand()),
    "Python's random module": lambda y: y * (random.random() < 2),
    "it prints": printing,
    "it logs a message": logging_a_message,
    "it asks for a graph break": breaking,
    "`torch.compile` is disabled": torch.compiler.disable(lambda y: y),
}


def padded(y):
    sizes = np.array(y.shape)
    if (sizes % np.power(2, 2) > 0).any():
        y = y + int(np.ceil(len(y) / 4)) * 4
    return y * (np.where(sizes > 4)[0] + 2).tolist()[0]


def in_numpys_own_types(y):
    """Python's numbers would give other results."""
    third = np.array([1, 3]).astype(np.float32).mean() / 6
    third += 1e-9
    return y * float(third - 0.33) + int(~np.any([len(y) > 4])) + isinstance(np.prod(y.shape), int)


ON_NUMBERS = {
    "a divisor": lambda y: y / np.sqrt(y.shape[-1]),
    "on the left": lambda y: np.log(len(y)) * y,
    "a size": lambda y: y.reshape(np.prod(y.shape[1:]), -1),
    "arrays": padded,
    "types": in_numpys_own_types,
}


@pytest.mark.parametrize("name", ON_NUMBERS)
def test_numpy_on_sizes_and_plain_numbers_is_traced(name):
    plain = Net(ON_NUMBERS[name])
    model = autoremat.optimize(copy.deepcopy(plain), "min")
    for rows in (4, 5, 6):
        x = torch.randn(rows, 8)
        assert torch.equal(model(x), plain(x))
        if name not in ("arrays", "types") or torch.__version__ >= "2.14":
            assert autoremat.get_plan(model).capture == "traced"


@pytest.mark.parametrize(
    "body",
    [
        lambda y: y * (torch.tensor(np.sqrt(2)).dtype == torch.float64),
        lambda y: y * (type(np.sqrt(2)) is not float),
        lambda y: y * hasattr(np.sqrt(2), "item"),
        lambda y: y * {2: 1}.get(np.prod([2]), 0),
        lambda y: y * ([np.sqrt(4)] == [2.0]),
    ],
)
def test_a_numpy_scalar_is_not_taken_for_a_python_number(body):
    assert autoremat.optimize(Net(body), "min")(torch.randn(4, 8)) > 0


def test_an_error_in_numpy_is_the_users_to_catch():
    model = autoremat.optimize(Net(lambda y: y * np.max([])), "min")
    with pytest.raises(ValueError, match="zero-size"):
        model(torch.randn(4, 8))


@pytest.fixture
def torch_logs_nothing(caplog, monkeypatch):
    for logger in ("torch", "torch._dynamo"):
        monkeypatch.setattr(logging.getLogger(logger), "propagate", True)
    yield
    assert not [each for each in caplog.get_records("call") if each.name.startswith("torch")]


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.usefixtures("torch_logs_nothing")
def test_reason_is_in_the_users_terms(reason):
    model = autoremat.optimize(Net(REASONS[reason]), "1GiB")
    model(torch.randn(4, 8))
    note = autoremat.get_plan(model).notes[0]
    assert reason in note
    assert "dynamo" not in note.lower()
    assert "aten" not in note


@pytest.mark.usefixtures("torch_logs_nothing")
def test_backward_without_a_fake_kernel_is_traced_for_each_size():
    model = autoremat.optimize(Net(lambda y: nn.MultiMarginLoss()(y, y.argmax(1))), "1GiB")
    for rows in (4, 5):
        model(torch.randn(rows, 8)).backward()
        assert autoremat.get_plan(model).capture == "traced"


def test_blocks_of_a_class_that_is_allowed_in_graphs_are_traced():
    """Diffusers marks all its transformer blocks so."""

    @torch.compiler.allow_in_graph
    class Marked(nn.Sequential):
        pass

    blocks = (Marked(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(3))
    plan, peak_bytes, eager_bytes = check(Net(nn.Sequential(*blocks)), "min", torch.randn(512, 8))
    assert plan.capture == "traced"
    assert peak_bytes < 0.7 * eager_bytes


class Rolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(1, 4, 3, padding=1), nn.Conv3d(4, 4, 3, padding=1)

    def forward(self, x):
        x = self.second(self.first(x)).movedim(1, -1)
        x = nn.functional.layer_norm(x, (4,)).movedim(-1, 1)
        return x.roll(1, 2).square().mean()


def test_a_layout_that_the_fake_kernel_gets_wrong_is_corrected(capture):
    """A convolution's backward copies a gradient that does not have its input's layout."""
    plan, _, _ = check(Rolling().double(), "min", torch.randn(1, 1, 20, 8, 8).double())
    assert plan.capture == ("recorded" if capture == "recorded" else "traced")


def test_deeply_nested_modules_are_traced():
    """PEFT around a model with several towers goes about as deep."""
    body, limit = nn.Tanh(), sys.getrecursionlimit()
    for _ in range(16):
        body = nn.Sequential(nn.Linear(8, 8), body)
    plan, _, _ = check(Net(body), "min", torch.randn(64, 8))
    assert plan.capture == "traced"
    assert sys.getrecursionlimit() == limit


def _tripled(_module, tensors, *_):
    return tuple(3 * x for x in tensors)


HOOKS = {
    "before forward": lambda module: module.register_forward_pre_hook(_tripled),
    "after forward": lambda module: module.register_forward_hook(lambda _m, _x, y: 3 * y),
    "with keywords": lambda module: module.register_forward_hook(
        lambda _m, _x, _named, y: 3 * y, with_kwargs=True
    ),
    "before backward": lambda module: module.register_full_backward_pre_hook(_tripled),
    "after backward": lambda module: module.register_full_backward_hook(_tripled),
}


@pytest.mark.parametrize("on_a_new_module", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_comes_after_the_trace_is_called(kind, on_a_new_module):
    plain = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    planned, x = autoremat.optimize(copy.deepcopy(plain), "1GiB"), torch.randn(4, 8)
    for model in (plain, planned):
        model(x).sum().backward()
        if on_a_new_module:
            model[1][1] = nn.Tanh()
        HOOKS[kind](model[1][1])
        model.zero_grad()
        model(x).sum().backward()
    assert torch.equal(planned[0].weight.grad, plain[0].weight.grad)
