"""Scenarios drawn from public bug reports against checkpointing and compilers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import random
from typing import Any

import torch
import torch.nn.functional as F
from hazards.harness import (
    ACTIVATION_BYTES,
    DEPTH,
    ROWS,
    WIDTH,
    Adapter,
    Stack,
    Wrap,
    batch,
    case,
    descend,
    error_name,
    finish,
    linear,
    loss_of,
    memory_use,
    observe,
    snapshot,
    step,
    tokens,
    train,
)
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

# --- State that the forward pass updates ---------------------------------------------


@case
def batchnorm_running_stats(wrap: Wrap) -> object:
    """Running statistics and batch counts advance once per forward pass."""
    model = nn.Sequential()
    for momentum in (0.1, 0.5, 0.9):
        model.append(nn.Conv2d(8, 8, 3, padding=1, bias=False))
        model.append(nn.BatchNorm2d(8, momentum=momentum))
        model.append(nn.SiLU())
    return train(model, wrap, lambda: torch.randn(8, 8, 16, 16))


@case
def batchnorm_cumulative_average(wrap: Wrap) -> object:
    """Without a momentum, the averaging weight follows the batch count."""
    return train(Stack(lambda: nn.BatchNorm1d(WIDTH, momentum=None)), wrap)


@case
def buffer_read_then_updated(wrap: Wrap) -> object:
    """Gradients use the value a buffer had when it was read, not its later one."""

    class Centre(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("centre", torch.zeros(WIDTH))

        def forward(self, x: Tensor) -> Tensor:
            centred = torch.tanh(x - self.centre)
            self.centre.lerp_(x.detach().mean(0), 0.5)
            return centred

    return train(Stack(Centre), wrap)


@case
def spectral_and_weight_norm(wrap: Wrap) -> object:
    """Parametrized weights follow updates, with one power iteration per pass."""
    model = Stack()
    parametrizations.spectral_norm(model.blocks[1][0])
    parametrizations.weight_norm(model.blocks[2][0])
    with torch.no_grad():  # Undo the convergence, so each iteration matters.
        model.blocks[1][0].parametrizations.weight.original.normal_()
    return train(model, wrap)


@case
def python_counter(wrap: Wrap) -> object:
    """A counter and a log kept in Python advance once per call and feed the result."""

    class WarmUp(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.calls = 0
            self.log: list[int] = []

        def forward(self, x: Tensor) -> Tensor:
            self.calls += 1
            self.log.append(self.calls)
            return x * min(1.0, 0.6 + 0.1 * self.calls)

    model = Stack(WarmUp)
    return train(model, wrap), [(b[2].calls, b[2].log) for b in model.blocks]


@case
def cache_argument_grows(wrap: Wrap) -> object:
    """A key cache passed in by the caller gains exactly one entry per call."""

    class Model(Stack):
        def forward(self, x: Tensor, cache: list[Tensor]) -> Tensor:
            hidden = self.blocks(x)
            keys = torch.cat([*cache, hidden[:16]])
            cache.append(hidden[:16].detach())
            return self.head((hidden @ keys.T / WIDTH).softmax(-1) @ keys)

    model = Model()
    net = wrap(model)
    cache: list[Tensor] = []
    return [step(model, net, batch(), cache) for _ in range(3)], snapshot(cache)


@case
def auxiliary_loss_on_attribute(wrap: Wrap) -> object:
    """A loss term that a layer leaves on itself is fresh and carries gradients."""

    class Penalty(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            self.penalty = x.square().mean()
            return x

    model = Stack(Penalty)
    net = wrap(model)
    seen = []
    for _ in range(3):
        output = net(batch())
        penalties = [block[2].penalty for block in model.blocks]
        seen.append(finish(model, loss_of(output) + sum(penalties), penalties))
    return seen


# --- Randomness ----------------------------------------------------------------------


@case
def dropout_stream(wrap: Wrap) -> object:
    """Masks match eager, and backward neither rewinds nor advances the generator."""
    model = Stack(lambda: nn.Dropout(0.25))
    net = wrap(model)
    seen = []
    for _ in range(3):
        output = net(batch())
        seen.append(finish(model, loss_of(output + torch.randn(WIDTH)), output))
    return seen


@case
def unused_and_repeated_draws(wrap: Wrap) -> object:
    """Random draws are not dropped when unused, merged when alike, or reordered."""

    class Noise(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            torch.rand_like(x)
            first, second = torch.rand_like(x), torch.rand_like(x)
            return torch.tanh(x * second) * (first + 0.5)

    return train(Stack(Noise), wrap)


@case
def private_generator(wrap: Wrap) -> object:
    """Noise from the model's own generator is the same in forward and backward."""
    generator = torch.Generator(torch.empty(0).device).manual_seed(1)

    class Noise(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * (torch.rand(ROWS, WIDTH, generator=generator) + 0.5)

    return train(Stack(Noise), wrap), generator.get_state()


@case
def python_layer_drop(wrap: Wrap) -> object:
    """Layers skipped through `random.random` change per step and get no gradient."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            for block in self.blocks:
                if random.random() > 0.45:
                    x = block(x)
            return self.head(x)

    return train(Model(), wrap)


@case
def python_shuffled_layers(wrap: Wrap) -> object:
    """An order drawn with `random.shuffle` is drawn anew for every step."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            order = list(range(DEPTH))
            random.shuffle(order)
            for index in order:
                x = self.blocks[index](x)
            return self.head(x)

    return train(Model(), wrap)


# --- Autocast ------------------------------------------------------------------------


@case
def autocast_toggled(wrap: Wrap) -> object:
    """Each call follows its own autocast state, with backward run outside it."""
    model = Stack(lambda: nn.LayerNorm(WIDTH))
    net = wrap(model)
    seen = []
    for enabled in (True, False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            output = net(batch())
        seen.append(finish(model, loss_of(output), output))
    return seen


@case
def autocast_full_precision_region(wrap: Wrap) -> object:
    """A region that turns autocast off also gets a full-precision backward pass."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            hidden = self.blocks(x)
            with torch.autocast("cpu", enabled=False):
                return self.head(hidden.float())

    model = Model()
    net = wrap(model)
    seen = []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            output = net(batch())
        seen.append(finish(model, loss_of(output), output))
    return seen


# --- In-place operations and aliasing ------------------------------------------------


@case
def inplace_through_views(wrap: Wrap) -> object:
    """Writes through views and into a fresh accumulator are applied exactly once."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            total = torch.zeros(ROWS, WIDTH)
            for block in self.blocks:
                x = block(x)
                x[:, :8].mul_(0.5)
                x.view(-1)[::3].add_(0.25)
                x = F.leaky_relu(x, 0.1, inplace=True)
                total.add_(x, alpha=0.25)
            return self.head(total)

    return train(Model(), wrap)


@case
def input_mutated_by_forward(wrap: Wrap) -> object:
    """A model that normalizes its input in place changes the caller's tensor once."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x.sub_(0.5).mul_(0.8))

    model = Model()
    net = wrap(model)
    inputs = [batch(), batch()]
    return [step(model, net, x) for x in inputs], inputs


@case
def output_mutated_by_caller(wrap: Wrap) -> object:
    """The caller may edit an output in place, and its returned view follows."""

    class Model(Stack):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            logits = super().forward(x)
            return logits, logits[:, :4]

    model = Model()
    net = wrap(model)
    seen = []
    for _ in range(2):
        logits, part = net(batch())
        logits.div_(2.0)
        seen.append(finish(model, loss_of(logits) + loss_of(part), (logits, part)))
    return seen


@case
def same_tensor_passed_twice(wrap: Wrap) -> object:
    """Two arguments that were one tensor on the first call may differ later."""

    class Model(Stack):
        def forward(self, query: Tensor, memory: Tensor) -> Tensor:
            return self.head(self.blocks(query) * memory.sigmoid())

    model = Model()
    net = wrap(model)
    x, y = batch().requires_grad_(), batch().requires_grad_()
    seen = [step(model, net, *pair) for pair in ((x, x), (x, y), (y, y))]
    return seen, x.grad * ROWS, y.grad * ROWS


# --- Changes between forward and backward --------------------------------------------


@case
def weight_modified_before_backward(wrap: Wrap) -> object:
    """Editing a weight that backward needs is an error, after which training works."""
    model = Stack()
    net = wrap(model)
    loss = loss_of(net(batch()))
    with torch.no_grad():
        model.blocks[1][0].weight.mul_(0.5)
    error = error_name(loss.backward)
    model.zero_grad()
    return error, step(model, net, batch())


@case
def bias_modified_before_backward(wrap: Wrap) -> object:
    """Editing a bias, which eager backward never reads, leaves gradients alone."""
    model = Stack()
    net = wrap(model)
    seen = []
    for _ in range(2):
        output = net(batch())
        with torch.no_grad():
            for block in model.blocks:
                block[0].bias.add_(0.1)
        seen.append(finish(model, loss_of(output), output))
    return seen


@case
def attribute_changed_before_backward(wrap: Wrap) -> object:
    """Backward uses the settings that were in force during its own forward pass."""
    model = Stack(Adapter)
    net = wrap(model)
    seen = []
    for scale in (0.1, 0.9):
        output = net(batch())
        for block in model.blocks:
            block[2].scale = scale
        seen.append(finish(model, loss_of(output), output))
    return seen


# --- Which parameters get which gradients --------------------------------------------


@case
def tied_weights(wrap: Wrap) -> object:
    """A weight used in several places gets one summed gradient and one hook call."""
    stack = Stack()
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), stack)
    model[0].weight = stack.head.weight
    stack.blocks[3] = stack.blocks[1]
    arrivals: list[Tensor] = []
    stack.head.weight.register_hook(lambda grad: arrivals.append(grad.clone()))
    return train(model, wrap, lambda: tokens(WIDTH)), arrivals


@case
def frozen_base_with_adapters(wrap: Wrap) -> object:
    """Adapters train although no input and no base weight requires a gradient."""
    stack = Stack(Adapter)
    model = nn.Sequential(nn.Embedding(64, WIDTH), stack).requires_grad_(False)
    for block in stack.blocks:
        block[2].requires_grad_(True)
    return train(model, wrap, lambda: tokens(64))


@case
def unfrozen_after_first_step(wrap: Wrap) -> object:
    """Flipping `requires_grad` between steps starts and stops a layer's training."""
    model = Stack()
    model.blocks[:2].requires_grad_(False)
    net = wrap(model)
    seen = [step(model, net, batch())]
    model.requires_grad_(True)
    seen.append(step(model, net, batch()))
    model.head.requires_grad_(False)
    return [*seen, step(model, net, batch())]


@case
def unused_output_head(wrap: Wrap) -> object:
    """A head whose output the loss ignores keeps a gradient of None, not zeros."""

    class Model(Stack):
        def __init__(self) -> None:
            super().__init__()
            self.second_head = linear()
            self.never_called = linear()

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self.blocks(x)
            return self.head(hidden), self.second_head(hidden)

    model = Model()
    net = wrap(model)
    return [finish(model, loss_of(net(batch())[task])) for task in (0, 1, 0)]


@case
def sparse_embedding_gradient(wrap: Wrap) -> object:
    """A sparse embedding gets a sparse gradient with the right entries."""
    model = nn.Sequential(nn.Embedding(128, WIDTH, sparse=True), Stack())
    net = wrap(model)
    seen = []
    for _ in range(2):
        loss_of(net(tokens(128))).backward()
        grad = model[0].weight.grad
        seen.append((grad.is_sparse, grad.to_dense(), observe(model[1])))
        descend(model.parameters())
    return seen


# --- Other ways of calling autograd --------------------------------------------------


@case
def retained_graph(wrap: Wrap) -> object:
    """A retained graph can be walked again, and a freed one raises as in eager."""
    model = Stack(lambda: nn.Dropout(0.1))
    net = wrap(model)
    seen = [step(model, net, batch())]
    output = net(batch())
    loss_of(output).backward(retain_graph=True)
    seen.append(observe(model))
    output.square().mean().backward()
    seen.append(observe(model))
    return seen, error_name(output.sum().backward)


@case
def several_forwards_in_flight(wrap: Wrap) -> object:
    """Three live forward passes keep their own activations, in any backward order."""
    model = Stack(lambda: nn.Dropout(0.1))
    net = wrap(model)
    seen = []
    for _ in range(2):
        left, right, last = (net(batch()) for _ in range(3))
        loss_of(left - right).backward()
        seen.append(finish(model, loss_of(last), (left, right, last)))
    return seen


@case
def autograd_grad_on_a_subset(wrap: Wrap) -> object:
    """`autograd.grad` and `backward(inputs=...)` touch only what they are asked for."""
    model = Stack()
    net = wrap(model)
    x = batch().requires_grad_()
    grads = torch.autograd.grad(loss_of(net(x)), [x, model.blocks[2][0].weight])
    untouched = observe(model, (grads[0] * ROWS, grads[1], x.grad))
    loss_of(net(x)).backward(inputs=[model.head.weight])
    return untouched, observe(model, x.grad)


@case
def gradient_penalty(wrap: Wrap) -> object:
    """A penalty on the input gradient is differentiated a second time."""
    model = Stack()
    net = wrap(model)
    seen = []
    for _ in range(2):
        x = batch().requires_grad_()
        score = net(x).mean(-1)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        penalty = (slope.norm(dim=-1) - 1).square().mean()
        seen.append(finish(model, score.mean() + penalty, slope))
    return seen


@case
def gradient_of_returned_feature(wrap: Wrap) -> object:
    """A returned feature map stays upstream of the logits computed from it."""

    class Model(Stack):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            feature = self.blocks(x)
            return self.head(feature), feature

    model = Model()
    logits, feature = wrap(model)(batch())
    feature.retain_grad()
    return finish(model, loss_of(logits)), snapshot(feature.grad)


@case
def custom_function_backward(wrap: Wrap) -> object:
    """A hand-written backward is used even though it is not the true derivative."""

    class SoftClip(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.clamp(max=1.0)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return grad / (1 + x.square())

    class Clip(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return SoftClip.apply(x)

    return train(Stack(Clip), wrap)


@case
def functional_call_with_other_weights(wrap: Wrap) -> object:
    """Weights swapped in for one call are the ones its backward pass uses."""
    model = Stack()
    net = wrap(model)
    first = step(model, net, batch())
    fast = {name: p * 0.9 for name, p in net.named_parameters()}
    output = torch.func.functional_call(net, fast, (batch(),))
    return first, finish(model, loss_of(output), output), step(model, net, batch())


@case
def model_with_own_checkpoints(wrap: Wrap) -> object:
    """A model that already checkpoints some blocks, in either style, still works."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            x = checkpoint(self.blocks[0], x, use_reentrant=False)
            x = checkpoint(self.blocks[1], x, use_reentrant=True)
            return self.head(self.blocks[3](self.blocks[2](x)))

    return train(Model(lambda: nn.Dropout(0.1)), wrap)


# --- Hooks ---------------------------------------------------------------------------


@case
def forward_hook_added_later(wrap: Wrap) -> object:
    """A hook added after the first step fires once per call until it is removed."""
    model = Stack()
    net = wrap(model)
    captured: list[Tensor] = []

    def halve(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
        captured.append(output.detach().mean(0))
        return output * 0.5

    seen = [step(model, net, batch())]
    with model.blocks[1].register_forward_hook(halve):
        seen.append(step(model, net, batch()))
    return seen, step(model, net, batch()), captured


@case
def tensor_hook_on_activation(wrap: Wrap) -> object:
    """A hook placed on an activation sees its gradient once and may replace it."""
    norms: list[Tensor] = []

    def reverse(grad: Tensor) -> Tensor:
        norms.append(grad.norm())
        return -grad

    class Reverse(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            x.register_hook(reverse)
            return x

    return train(Stack(Reverse), wrap), norms


@case
def optimizer_in_backward(wrap: Wrap) -> object:
    """Parameters may be updated by a hook as soon as their gradient is complete."""
    model = Stack()
    grads: dict[str, list[Tensor]] = {}

    def update(name: str, parameter: Tensor) -> None:
        grads[name].append(parameter.grad.clone())
        descend([parameter])

    for name, parameter in model.named_parameters():
        grads[name] = []
        parameter.register_post_accumulate_grad_hook(functools.partial(update, name))
    return train(model, wrap), grads


# --- Changes between steps -----------------------------------------------------------


@case
def train_eval_and_no_grad(wrap: Wrap) -> object:
    """Training, evaluation and gradient-free calls can be interleaved freely."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            return self.head(F.dropout(self.blocks(x), 0.25, self.training))

    model = Model(lambda: nn.BatchNorm1d(WIDTH))
    net = wrap(model)
    with torch.no_grad():
        seen = [observe(model, net(batch()))]
    seen.append(step(model, net, batch()))
    net.eval()
    seen.append(step(model, net, batch()))
    with torch.inference_mode():
        seen.append(observe(model, net(batch())))
    net.train()
    return seen, step(model, net, batch())


@case
def attribute_changed_between_steps(wrap: Wrap) -> object:
    """Switches and scales set on submodules take effect on the next call."""
    model = Stack(Adapter)
    net = wrap(model)
    seen = []
    for enabled, scale in ((True, 0.5), (False, 0.5), (True, 0.25), (True, 0.75)):
        for block in model.blocks:
            block[2].enabled, block[2].scale = enabled, scale
        seen.append(step(model, net, batch()))
    return seen


@case
def dtype_changed_after_wrapping(wrap: Wrap) -> object:
    """Casting the wrapper casts the weights that it computes with."""
    model = Stack(lambda: nn.LayerNorm(WIDTH))
    net = wrap(model)
    loss_of(net(batch())).backward()
    first = observe(model)
    model.zero_grad()  # No update: float32 rounding would exceed float64 tolerances.
    net.to(torch.float64)
    return first, step(model, net, batch().double())


@case
def failed_call_then_recovery(wrap: Wrap) -> object:
    """A bad input raises the model's own error and spoils none of the later calls."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            if x.dim() != 2:
                raise ValueError("expected a matrix")
            return super().forward(x)

    model = Model(lambda: nn.Dropout(0.1))
    net = wrap(model)
    wrong_rank = error_name(lambda: net(batch(8, 64)))
    first = step(model, net, batch())
    wrong_width = error_name(lambda: net(torch.ones(ROWS, WIDTH + 1)))
    return wrong_rank, first, wrong_width, step(model, net, batch())


# --- Shapes and control flow ---------------------------------------------------------


@case
def changing_batch_and_length(wrap: Wrap) -> object:
    """Ten batch shapes, with sizes of one and a transposed layout, all work."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            size, length, _ = x.shape
            position = torch.arange(length).unsqueeze(-1) / length
            hidden = self.blocks((x + position).contiguous().view(-1, WIDTH))
            return self.head(hidden).view(size, length, WIDTH)

    model = Model()
    net = wrap(model)
    shapes = [(8, 64), (8, 48), (5, 64), (1, 300), (300, 1), (16, 16)]
    shapes += [(3, 99), (7, 70), (9, 33), (12, 80)]
    inputs = [*(batch(*shape) for shape in shapes), batch(64, 8).transpose(0, 1)]
    return [step(model, net, x) for x in inputs]


@case
def branch_on_tensor_value(wrap: Wrap) -> object:
    """A branch and a scale taken from `.item()` follow each input's values."""

    class Model(Stack):
        def forward(self, x: Tensor) -> Tensor:
            hidden = self.blocks[1](self.blocks[0](x))
            level = x.mean().item()
            hidden = self.blocks[2](hidden) if level > 0 else self.blocks[3](hidden)
            return self.head(hidden / (1 + abs(level)))

    model = Model()
    net = wrap(model)
    return [step(model, net, batch() + shift) for shift in (0.5, -0.5, 0.2)]


@case
def mixture_of_experts(wrap: Wrap) -> object:
    """Experts get a different number of rows each step, and an idle one gets none."""

    class Model(Stack):
        def __init__(self) -> None:
            super().__init__()
            self.router = linear(DEPTH)
            with torch.no_grad():
                self.router.bias[-1] = -50.0

        def forward(self, x: Tensor) -> Tensor:
            gate, choice = self.router(x).softmax(-1).max(-1)
            mixed = torch.zeros_like(x)
            for index, expert in enumerate(self.blocks):
                rows = (choice == index).nonzero().squeeze(1)
                if rows.numel() > 0:
                    mixed = mixed.index_add(0, rows, expert(x[rows]) * gate[rows, None])
            return self.head(mixed)

    return train(Model(), wrap)


@case
def lstm_with_carried_state(wrap: Wrap) -> object:
    """A stacked LSTM starts from no state and then from the previous chunk's."""
    model = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2, batch_first=True)
    net = wrap(model)
    state = None
    seen = []
    for _ in range(3):
        output, state = net(batch(24, 16), state)
        seen.append(finish(model, 10 * loss_of(output), (output, state)))
        state = tuple(part.detach() for part in state)
    return seen


# --- The wrapper as a module ---------------------------------------------------------


@case
def structured_inputs_and_outputs(wrap: Wrap) -> object:
    """Keyword, nested and optional inputs go in, and a dataclass comes out."""

    @dataclasses.dataclass
    class Result:
        logits: Tensor
        extras: dict[str, Any]

    class Model(Stack):
        def forward(self, data: dict[str, Tensor], *, mask: Any = None) -> Result:
            hidden = self.blocks(data["x"])
            logits = self.head(hidden if mask is None else hidden * mask)
            extras = {"best": logits.argmax(-1), "mean": hidden.mean().detach()}
            return Result(logits, {**extras, "masked": mask is not None, "aux": None})

    model = Model()
    net = wrap(model)
    seen = []
    for options in ({}, {"mask": batch() > 0}, {"mask": None}):
        result = net({"x": batch()}, **options)
        seen.append(finish(model, loss_of(result.logits), result))
    return seen


@case
def state_dict_round_trip(wrap: Wrap) -> object:
    """The wrapper saves and loads under the model's own keys."""
    model, donor = (Stack(lambda: nn.BatchNorm1d(WIDTH)) for _ in range(2))
    net = wrap(model)
    first = step(model, net, batch())
    keys = list(net.state_dict()), [name for name, _ in net.named_parameters()]
    report = net.load_state_dict(donor.state_dict(), strict=False)
    return keys, tuple(report), first, step(model, net, batch())


@case
def attributes_through_the_wrapper(wrap: Wrap) -> object:
    """The model's mode, submodules and plain attributes are reachable and settable."""

    class Model(Stack):
        temperature = 1.0

        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x) / self.temperature

    model = Model().eval()
    net = wrap(model)
    first = step(model, net, batch())
    net.temperature = 2.0
    second = step(model, net, batch())
    return first, second, net.training, getattr(net, "head", None) is model.head


@case
def deepcopy_is_independent(wrap: Wrap) -> object:
    """A deep copy computes with, and trains, only its own weights."""
    model = Stack()
    net = wrap(model)
    first = step(model, net, batch())
    twin = copy.deepcopy(net)
    second = step(model, net, batch())
    output = twin(batch())
    loss_of(output).backward()
    return first, second, observe(model, output), [p.grad for p in twin.parameters()]


@case
def pickle_round_trip(wrap: Wrap) -> object:
    """A wrapper that has already run can be saved whole, loaded and trained."""
    model = Stack()
    net = wrap(model)
    first = step(model, net, batch())
    file = io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    output = loaded(batch())
    loss_of(output).backward()
    return first, observe(model, output), [p.grad for p in loaded.parameters()]


# --- Memory --------------------------------------------------------------------------


@case
def abandoned_forward_is_freed(wrap: Wrap) -> object:
    """Dropping an output without a backward pass frees its activations at once."""
    model = Stack(nn.Tanh)
    net = wrap(model)
    seen = [step(model, net, batch()) for _ in range(2)]

    def abandon() -> None:
        for _ in range(3):
            net(batch())

    _, held = memory_use(abandon)
    return seen, step(model, net, batch()), {"freed": held < ACTIVATION_BYTES}


@case
def peak_memory_not_above_eager(wrap: Wrap) -> object:
    """Neither a training step nor a gradient-free call peaks above the plain model."""
    model = nn.Sequential(Stack(), Stack())
    net = wrap(model)
    x = batch()

    def peak(module: nn.Module, with_grad: bool) -> int:
        def run() -> None:
            with torch.set_grad_enabled(with_grad):
                output = module(x)
            if with_grad:
                output.sum().backward()
                model.zero_grad()

        run()
        return memory_use(run)[0]

    within = {
        label: peak(net, with_grad) <= peak(model, with_grad) + 2 * ACTIVATION_BYTES
        for label, with_grad in (("training", True), ("no_grad", False))
    }
    return step(model, net, x), within
