"""Further scenarios of the same kinds as the reported ones."""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from hazards.harness import (
    ROWS,
    WIDTH,
    Stack,
    batch,
    case,
    error_name,
    finish,
    linear,
    loss_of,
    observe,
    step,
    tokens,
    train,
)
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stack_with(function):
    return Stack(lambda: Apply(function))


# --- State ---------------------------------------------------------------------------


@case
def buffer_rebound_each_call(wrap):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(WIDTH))

        def forward(self, x):
            scaled = torch.tanh(x / self.scale)
            self.scale = 0.5 * self.scale + 0.5 * x.detach().std(0)
            return scaled

    return train(Stack(Average), wrap)


@case
def codebook_updated_through_data(wrap):
    class Quantize(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(16, WIDTH))

        def forward(self, x):
            nearest = torch.cdist(x.detach(), self.codes).argmin(-1)
            quantized = self.codes[nearest]
            self.codes.data.index_add_(0, nearest, x.detach(), alpha=0.01)
            return x + 0.5 * (quantized - x).detach()

    return train(Stack(Quantize), wrap)


@case
def fake_quantization_observers(wrap):
    from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize

    kinds = itertools.cycle([FakeQuantize, FusedMovingAvgObsFakeQuantize])
    return train(Stack(lambda: next(kinds)()), wrap)


@case
def instance_norm_statistics(wrap):
    model = Stack(lambda: nn.InstanceNorm1d(64, track_running_stats=True))
    return train(model, wrap, lambda: batch(8, 64))


@case
def shared_batchnorm_frozen_later(wrap):
    norm = nn.BatchNorm1d(WIDTH)
    model = Stack(lambda: norm)
    net = wrap(model)
    first = step(model, net, batch())
    norm.eval()
    return first, step(model, net, batch())


@case
def embedding_renormalized_in_forward(wrap):
    model = nn.Sequential(nn.Embedding(1024, WIDTH, max_norm=2.0), Stack())
    return train(model, wrap, lambda: tokens(1024))


@case
def table_cached_and_grown(wrap):
    class Positions(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x)).cos()[:, None]
            return x * self.table[: len(x)]

    model = Stack(Positions)
    net = wrap(model)
    return [step(model, net, batch(rows)) for rows in (256, 512, 256)]


@case
def queue_overwritten_after_use(wrap):
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.randn(1024, WIDTH))
            self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

        def forward(self, x):
            keys = super().forward(x)
            scores = (keys @ self.queue.clone().T).softmax(-1)
            start = int(self.pointer)
            self.queue[start : start + 64] = keys[:64].detach()
            self.pointer += 64
            return scores[:, :WIDTH] + keys

    return train(Model(), wrap)


@case
def lazy_and_data_dependent_initialization(wrap):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.ready = nn.Parameter(torch.zeros(WIDTH)), False

        def forward(self, x):
            if not self.ready:
                self.shift.data.copy_(-x.mean(0))
                self.ready = True
            return torch.tanh(x + self.shift)

    return train(nn.Sequential(nn.LazyLinear(WIDTH), Stack(ActNorm)), wrap)


@case
def weights_set_by_pre_hooks(wrap):
    model = Stack()
    nn.utils.spectral_norm(model.blocks[1][0])
    prune.l1_unstructured(model.blocks[2][0], "weight", 0.5)
    return train(model, wrap)


@case
def weight_clamped_in_forward(wrap):
    class Model(Stack):
        def forward(self, x):
            for block in self.blocks:
                block[0].weight.data.clamp_(-0.4, 0.4)
            return super().forward(x)

    return train(Model(), wrap)


@case
def training_flag_flipped_in_flight(wrap):
    model = Stack(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)))
    net = wrap(model)
    output = net(batch())
    net.eval()
    with torch.no_grad():
        net(batch())
    return finish(model, loss_of(output), output)


# --- Edits between forward and backward ----------------------------------------------


class Shifted(Stack):
    def forward(self, x):
        return super().forward(x + 1)


@case
def input_refilled_before_backward(wrap):
    model, x = Shifted(), batch()
    net = wrap(model)
    losses = [loss_of(net(x.normal_())) for _ in range(3)]
    x.zero_()
    return finish(model, sum(losses))


@case
def input_refilled_through_numpy(wrap):
    model, array = Shifted(), np.zeros((ROWS, WIDTH), np.float32)
    net = wrap(model)
    losses = []
    for _ in range(2):
        array[:] = np.random.randn(ROWS, WIDTH)
        losses.append(loss_of(net(torch.from_numpy(array))))
    array[:] = 0
    return finish(model, sum(losses))


@case
def saved_input_edited_is_an_error(wrap):
    model, x = Stack(), batch()
    loss = loss_of(wrap(model)(x))
    x.zero_()
    return error_name(loss.backward)


@case
def saved_output_edited_is_an_error(wrap):
    output = wrap(nn.Sequential(Stack(), nn.Sigmoid()))(batch())
    output.mul_(2)
    return error_name(output.sum().backward)


@case
def bias_data_replaced_before_backward(wrap):
    model = Stack()
    output = wrap(model)(batch())
    for block in model.blocks:
        block[0].bias.data = torch.ones(WIDTH)
    return finish(model, loss_of(output), output)


@case
def generator_and_discriminator(wrap):
    maker, judge = Stack(), Stack(lambda: nn.BatchNorm1d(WIDTH))
    make, score = wrap(maker), wrap(judge)
    seen = []
    for _ in range(2):
        fake = make(batch())
        seen.append(finish(judge, loss_of(score(batch())) - loss_of(score(fake.detach()))))
        seen.append(finish(maker, loss_of(score(fake))))
        judge.zero_grad()
    return seen


# --- Randomness ----------------------------------------------------------------------


@case
def numpy_randomness(wrap):
    private = np.random.default_rng(0)

    def noise(x):
        mask = torch.from_numpy(np.random.rand(ROWS, 1).astype(np.float32))
        return x * (mask.to(x.device) + 0.5) * private.uniform(0.8, 1.2) * np.random.beta(8, 1)

    return train(stack_with(noise), wrap), private.random()


@case
def python_random_scales(wrap):
    private = random.Random(0)
    model = stack_with(lambda x: x * random.uniform(0.8, 1.2) + private.gauss(0, 0.1))
    return train(model, wrap), private.random()


@case
def layer_drop_by_torch(wrap):
    return train(stack_with(lambda x: x.tanh() if torch.rand([]) < 0.5 else x), wrap)


@case
def reseeded_inside_forward(wrap):
    def noise(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            fixed = torch.rand_like(x)
        return F.dropout(x * (fixed + 0.5), 0.1)

    return train(stack_with(noise), wrap)


@case
def reseeded_before_backward(wrap):
    model = Stack(lambda: nn.Dropout(0.25))
    output = wrap(model)(batch())
    torch.manual_seed(99)
    return finish(model, loss_of(output), output)


@case
def other_random_operators(wrap):
    def noise(x):
        x = F.rrelu(x, training=True) + F.gumbel_softmax(x, hard=True)
        x = x[torch.randperm(ROWS)] * torch.empty_like(x).uniform_(0.5, 1.5)
        picked = torch.multinomial(x.detach().softmax(-1), 1)
        return F.alpha_dropout(x, 0.1, True) + 0.1 * x.gather(1, picked)

    return train(stack_with(noise), wrap)


@case
def noise_drawn_in_backward(wrap):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand_like(x) > 0.1
            return x * ctx.mask

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.mask * (torch.rand_like(grad) + 0.5)

    return train(stack_with(lambda x: F.dropout(Noisy.apply(x), 0.1)), wrap)


@case
def attention_dropout(wrap):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return train(model, wrap, lambda: batch(8, 64), steps=2)


# --- Autograd ------------------------------------------------------------------------


@case
def gradient_inside_forward(wrap):
    class Model(Stack):
        def forward(self, x):
            x = x.clone().requires_grad_()
            energy = super().forward(x).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    return train(Model(), wrap)


@case
def hessian_vector_product(wrap):
    model = Stack(lambda: nn.Dropout(0.1))
    weights = list(model.parameters())
    grads = torch.autograd.grad(loss_of(wrap(model)(batch())), weights, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)


@case
def batched_gradients(wrap):
    model, x = Stack(lambda: nn.Dropout(0.1)), batch().requires_grad_()
    net = wrap(model)
    rows = torch.autograd.grad(net(x).mean(0)[:3], x, torch.eye(3) * ROWS, is_grads_batched=True)
    return rows, step(model, net, x)


@case
def functional_transforms(wrap):
    model = Stack()
    net = wrap(model)
    first = step(model, net, batch())

    def loss(weights, x):
        return torch.func.functional_call(net, weights, (x,)).square().mean()

    weights = {name: p.detach() for name, p in net.named_parameters()}
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch(4))
    tangent = torch.func.jvp(net, (batch(),), (batch(),))[1]
    return first, per_sample, tangent, step(model, torch.vmap(net), batch(8, 64))


@case
def forward_mode(wrap):
    model, dual = Stack(), torch.autograd.forward_ad
    net = wrap(model)
    with dual.dual_level():
        output, tangent = dual.unpack_dual(net(dual.make_dual(batch(), batch())))
    return finish(model, loss_of(output + tangent), tangent)


@case
def accumulation_over_batches(wrap):
    model = Stack(lambda: nn.Dropout(0.1))
    net = wrap(model)
    for _ in range(3):
        loss_of(net(batch())).backward()
    return observe(model)


@case
def output_fed_back(wrap):
    model = Stack(nn.Tanh)
    net = wrap(model)
    return [step(model, lambda x: net(net(net(x))), batch()) for _ in range(2)]


@case
def outputs_walked_one_by_one(wrap):
    class Model(Stack):
        def forward(self, x):
            early = self.blocks[:2](x)
            return early.square().mean(), self.head(self.blocks[2:](early)), x

    model = Model()
    penalty, output, same = wrap(model)(x := batch())
    penalty.backward(retain_graph=True)
    return observe(model), finish(model, loss_of(output)), same is x


@case
def no_grad_teacher_inside(wrap):
    class Model(Stack):
        def forward(self, x):
            with torch.no_grad():
                target = self.blocks(x.flip(0))
            return super().forward(x) - target

    return train(Model(lambda: nn.Dropout(0.1)), wrap)


@case
def function_with_effects_and_several_outputs(wrap):
    calls = []

    class Split(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append("forward")
            sign = x > 0
            ctx.mark_non_differentiable(sign)
            ctx.save_for_backward(x.tanh())
            return x.tanh(), x * 2, sign

        @staticmethod
        def backward(ctx, grad, unused, _):
            calls.append("backward")
            (saved,) = ctx.saved_tensors
            return saved.square_().neg_().add_(1) * grad + unused

    return train(stack_with(lambda x: Split.apply(x)[0]), wrap), calls


@case
def function_through_numpy(wrap):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            result = torch.empty_like(x)
            np.sin(x.detach().numpy(), out=result.numpy())
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    return train(stack_with(Sine.apply), wrap)


@case
def complex_and_sparse_operands(wrap):
    adjacency = (torch.eye(ROWS) + torch.eye(ROWS).roll(1, 0)).to_sparse() / 2

    def mix(x):
        spectrum = torch.fft.rfft(torch.sparse.mm(adjacency, x))
        return torch.fft.irfft(spectrum * spectrum.conj().sgn().roll(1, 0))

    return train(stack_with(mix), wrap)


@case
def wrapped_in_a_checkpoint(wrap):
    model = Stack(lambda: nn.Dropout(0.1))
    net = wrap(model)
    calls = [functools.partial(checkpoint, net, use_reentrant=r) for r in (False, True, False)]
    return [step(model, call, batch().requires_grad_()) for call in calls]


@case
def callers_saved_tensor_hooks(wrap):
    model = Stack()
    net = wrap(model)
    with torch.autograd.graph.save_on_cpu():
        output = net(batch())
    return finish(model, loss_of(output), output)


@case
def backward_inside_autocast(wrap):
    model = Stack(lambda: nn.LayerNorm(WIDTH))
    net = wrap(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = net(batch())
        return finish(model, loss_of(output), output)


@case
def anomaly_detection(wrap):
    with torch.autograd.set_detect_anomaly(True):
        return train(Stack(), wrap, steps=2)


# --- Hooks ---------------------------------------------------------------------------


@case
def module_backward_hooks_added_later(wrap):
    model, seen = Stack(), []
    net = wrap(model)
    first = step(model, net, batch())
    model.blocks[1].register_full_backward_hook(lambda _, given, got: seen.append(got[0].norm()))
    model.blocks[2].register_full_backward_pre_hook(lambda _, got: (got[0] * 2,))
    return first, step(model, net, batch()), step(model, net, batch()), seen


@case
def global_and_pre_hooks_added_later(wrap):
    model, called = Stack(), []
    net = wrap(model)
    seen = [step(model, net, batch())]
    hook = nn.modules.module.register_module_forward_hook
    with hook(lambda module, *_: called.append(type(module).__name__)):
        seen.append(step(model, net, batch()))
    model.head.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    return seen, step(model, net, batch()), called


@case
def gradient_of_a_hooked_activation(wrap):
    model, kept = Stack(), []
    model.blocks[1].register_forward_hook(lambda _, args, output: kept.append(output))
    net = wrap(model)
    output = net(batch())
    (grad,) = torch.autograd.grad(output.sum(), kept[-1])
    output = net(batch())
    kept[-1].retain_grad()
    return grad, finish(model, loss_of(output) + loss_of(kept[-1])), kept[-1].grad * ROWS


@case
def parameter_hook_added_in_flight(wrap):
    model = Stack()
    output = wrap(model)(batch())
    model.blocks[0][0].weight.register_hook(torch.sign)
    output.register_hook(lambda grad: grad * 3)
    return finish(model, loss_of(output))


@case
def failed_backward_then_recovery(wrap):
    model = Stack(lambda: nn.Dropout(0.1))
    net = wrap(model)
    with model.blocks[2][0].weight.register_hook(lambda grad: 1 / 0):
        error = error_name(lambda: step(model, net, batch()))
    model.zero_grad()
    return error, step(model, net, batch())


# --- The module stays itself ---------------------------------------------------------


@case
def layers_and_weights_replaced(wrap):
    model = Stack()
    net = wrap(model)
    seen = [step(model, net, batch())]
    net.head = linear(8)
    net.blocks.append(nn.Tanh())
    seen.append(step(model, net, batch()))
    net.head.weight = nn.Parameter(torch.randn(8, WIDTH))
    net.blocks[0][1].forward = torch.sin
    seen.append(step(model, net, batch()))
    net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
    return seen, step(model, net, batch())


@case
def many_instances(wrap):
    models = [nn.Sequential(linear(8 + extra), nn.GELU(), nn.Tanh()) for extra in range(10)]
    return [train(model, wrap, steps=1) for model in models]


@case
def child_and_parent_both_wrapped(wrap):
    model = Stack()
    wrap(model.blocks)
    return train(model, wrap)


@case
def class_and_signature(wrap):
    model = Stack()
    net = wrap(model)
    looks = type(net).__name__, str(inspect.signature(net.forward)), repr(net)
    return looks, step(model, net.forward, batch()), step(model, lambda x: net(x=x), batch())


@case
def calls_from_several_threads(wrap):
    model = Stack()
    net = wrap(model)

    def gradients(x):
        return torch.autograd.grad(loss_of(net(x)), list(model.parameters()))

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(gradients, [batch(ROWS + 8 * (i % 3)) for i in range(12)]))
    return found, step(model, net, batch())


@case
def channels_last_later(wrap):
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*blocks))
    net = wrap(model)
    first = step(model, net, torch.randn(8, 8, 16, 16))
    net.to(memory_format=torch.channels_last)
    return first, step(model, net, torch.randn(8, 8, 16, 16))


@case
def first_forward_abandoned(wrap):
    """A failed trace left cycles that held the frames of its callers, with their results."""
    model = stack_with(lambda x: x.tanh() * np.random.uniform(0.9, 1.1))
    net = wrap(model)
    gc.disable()
    try:
        freed = weakref.ref(net(batch()))() is None
    finally:
        gc.enable()
    return freed, step(model, net, batch())


# --- Shapes --------------------------------------------------------------------------


@case
def empty_and_masked_batches(wrap):
    class Model(Stack):
        def forward(self, x, keep):
            return super().forward(x[keep])

    model = Model()
    net = wrap(model)
    outputs = (net(batch(), torch.rand(ROWS) < share) for share in (0.5, 0.0, 0.9, 0.1))
    return [finish(model, output.square().sum() / ROWS, output) for output in outputs]


@case
def loop_count_argument(wrap):
    class Model(Stack):
        def forward(self, x, rounds):
            for _ in range(rounds):
                x = self.blocks[0](x).tanh()
            return self.head(x)

    model = Model()
    net = wrap(model)
    return [step(model, net, batch(), rounds) for rounds in (3, 5, 0, 3)]


@case
def packed_sequences(wrap):
    rnn = nn.GRU(WIDTH, WIDTH, num_layers=2, bidirectional=True, dropout=0.1)
    net = wrap(rnn)
    seen = []
    for lengths in ([4, 3, 1] * 16, [2, 4] * 24):
        packed = nn.utils.rnn.pack_padded_sequence(batch(4, 48), lengths, enforce_sorted=False)
        output = net(packed)[0].data
        seen.append(finish(rnn, 10 * loss_of(output), output))
    return seen
