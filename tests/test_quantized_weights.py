"""A step with frozen weights of a tensor subclass traces whole, as QLoRA's does."""

import bitsandbytes
import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, observe
from torch import nn
from torch.utils._pytree import tree_map_only
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

import autoremat

pytestmark = pytest.mark.cpu

ROWS, WIDTH = 2048, 64
GAIN = {"now": 1.0}


class Rounded(nn.Parameter):
    """Whole numbers, which `__torch_function__` scales in a product."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return F.linear(args[0], args[1].float() / 512)
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo):
        return Rounded(self.data.clone(), requires_grad=False)


class Wrapper(torch.Tensor):
    """Keeps its data in half precision, perhaps inside another wrapper."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride())

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], type(self)

    @staticmethod
    def __tensor_unflatten__(parts, kind, size, strides):
        return kind(parts["inner"])

    def opened(self):
        return self.inner.float()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            return func(*tree_map_only(cls, lambda x: x.opened(), args))
        return cls(func(args[0].inner, *args[1:], **(kwargs or {})))


class Adjustable(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return result * GAIN["now"] if func is torch.ops.aten.mm.default else result


def with_weight(convert):
    def linear(inputs, outputs):
        layer = nn.Linear(inputs, outputs, bias=False)
        weight = convert(layer.weight.detach())
        layer.weight = weight if type(weight) is Rounded else nn.Parameter(weight, False)
        return layer

    return linear


def four_bits(inputs, outputs, bias=False, nested=False, dtype=torch.float32):
    layer = bitsandbytes.nn.Linear4bit(inputs, outputs, bias, dtype, nested, "nf4")
    return layer.to("cpu").requires_grad_(False)


def eight_bits(inputs, outputs):
    layer = nn.Sequential(nn.Linear(inputs, outputs)).requires_grad_(False)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


LINEARS = {
    "bitsandbytes": four_bits,
    "bitsandbytes, quantized twice": lambda *sizes: four_bits(*sizes, bias=True, nested=True),
    "torchao's NF4": with_weight(lambda x: to_nf4(x, 64, 64)),
    "torchao's int8": eight_bits,
    "torch function": with_weight(lambda x: Rounded((512 * x).to(torch.int8), False)),
    "wrapper": with_weight(lambda x: Wrapper(x.half())),
    "wrapper in a wrapper": with_weight(lambda x: Wrapper(Wrapper(x.half()))),
}


class Adapted(nn.Module):
    def __init__(self, linear, between=lambda: None, widening=4):
        super().__init__()
        self.between, wide = between, widening * WIDTH
        self.adapters = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.blocks = nn.ModuleList(
            nn.Sequential(linear(WIDTH, wide), nn.Tanh(), nn.GELU(), linear(wide, WIDTH))
            for _ in range(4)
        )

    def forward(self, x):
        for adapter, block in zip(self.adapters, self.blocks, strict=True):
            x = x + block(adapter(x))
            self.between()
        return x.square().mean()


def twins(*args):
    """Two equal models. Not every quantized weight can be deep-copied."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Adapted(*args))
    return *models, torch.randn(ROWS, WIDTH)


@pytest.mark.parametrize("name", LINEARS)
def test_it_traces_and_gives_eagers_bits(name):
    model, plain, x = twins(LINEARS[name])
    eager = observe(plain, x)
    autoremat.optimize(model, budget := int(0.7 * eager.peak_bytes), exact=True)
    for _ in range(2):
        assert_same(ours := observe(model, x), eager)
        assert ours.peak_bytes <= budget
    assert autoremat.get_plan(model).capture == "traced"


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao's NF4"])
@pytest.mark.parametrize("between", [lambda: None, torch._dynamo.graph_break])
def test_it_runs_compiled_inside_the_budget(name, between):
    model, plain, x = twins(LINEARS[name], between)
    eager = observe(plain, x)
    autoremat.optimize(model, budget := int(0.8 * eager.peak_bytes), compile=True)
    for _ in range(4):
        assert_same(ours := observe(model, x), eager, rounding=1e-5)
        assert ours.peak_bytes <= budget
    assert "fused_" in autoremat.get_plan(model).code


def test_a_first_step_that_casts_the_biases_does_not_keep_later_ones_from_tracing():
    model, plain, x = twins(lambda *sizes: four_bits(*sizes, bias=True, dtype=torch.bfloat16))
    autoremat.optimize(model, "80%", exact=True)
    for capture in ("recorded", "traced"):
        assert_same(ours := observe(model, x), observe(plain, x))
        plan = autoremat.get_plan(model)
        assert plan.capture == capture and ours.peak_bytes <= plan.budget_bytes


def test_four_bit_products_run_in_chunks():
    model, x = (
        Adapted(LINEARS["bitsandbytes, quantized twice"], widening=16),
        torch.randn(ROWS, WIDTH),
    )
    _, peak_bytes, _ = check(model, "min", x, rounding=1e-5)
    assert peak_bytes < 16 * x.nbytes  # the input of one GELU


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao's NF4", "wrapper"])
def test_new_weights_count_from_the_next_step(name):
    model, plain, x = twins(LINEARS[name])
    autoremat.optimize(model, "70%", exact=True)
    before = observe(model, x)
    for each in (model, plain):
        torch.manual_seed(2)
        each.blocks[1][0].weight = LINEARS[name](WIDTH, 4 * WIDTH).weight
    assert_same(after := observe(model, x), observe(plain, x))
    assert after.loss != before.loss


def test_an_edit_between_the_passes_does_not_reach_the_gradients():
    model, plain, x = twins(LINEARS["torch function"])
    autoremat.optimize(model, "min", exact=True)
    for each in (model, plain):
        loss = each(x)
        each.blocks[1][0].weight.mul_(2)
        loss.backward()
    assert torch.equal(model.adapters[0].weight.grad, plain.adapters[0].weight.grad)


def test_a_wrapper_that_reads_python_state_is_recorded(monkeypatch):
    model, plain, x = twins(with_weight(lambda x: Adjustable(x.half())))
    autoremat.optimize(model, "70%")
    for gain in (1.0, 2.0):
        monkeypatch.setitem(GAIN, "now", gain)
        assert_same(observe(model, x), observe(plain, x))
    assert "`Adjustable` uses `GAIN`" in autoremat.get_plan(model).notes[0]


def test_a_step_that_returns_a_wrapper_is_recorded():
    model, _, x = twins(LINEARS["wrapper"])
    weight = model.blocks[0][0].weight
    step = autoremat.optimize(lambda x: (model(x), weight.t()), "70%")
    loss, transposed = step(x)
    loss.backward()
    assert torch.equal(transposed.inner, weight.inner.t())
    assert autoremat.get_plan(step).capture == "recorded"
