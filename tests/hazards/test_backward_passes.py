"""Other ways to run a traced step's backward pass than `loss.backward()` and then an optimizer."""

import contextlib
import copy
import functools

import pytest
import torch
from against_eager import assert_same, observe
from hazards.harness import memory_use
from torch import nn
from torch.autograd.graph import GradientEdge
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.peak import measure_peak_bytes


class Residual(nn.Module):
    def __init__(self, width, depth=8, by_hand=False, ending=lambda x, _: x.square().mean()):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(depth)
        )
        self.by_hand, self.ending = by_hand, ending

    def forward(self, x):
        states = []
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.by_hand else block(x))
            states.append(x)
        return self.ending(x, states)


def step_in_hooks(model):
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return model


@pytest.mark.parametrize(("by_hand", "budget"), [(False, "min"), (False, "50%"), (True, "1GiB")])
def test_gradients_that_a_hook_frees_are_not_held(by_hand, budget):
    plain, x = Residual(128, by_hand=by_hand), torch.randn(128, 128)
    plain.blocks[5][0].weight = plain.blocks[2][0].weight
    eager, planned = step_in_hooks(copy.deepcopy(plain)), step_in_hooks(plain)
    autoremat.optimize(planned, budget, exact=True)
    for _ in range(2):
        eager_bytes, peak_bytes = (
            measure_peak_bytes(lambda model=model: model(x).backward(), x.device)
            for model in (eager, planned)
        )
        plan = autoremat.get_plan(planned)
        assert peak_bytes <= min(plan.budget_bytes, eager_bytes)
        assert peak_bytes < 0.7 * plan.trainable_bytes
        assert plan.baseline_peak_bytes == pytest.approx(eager_bytes, rel=0.05)
    torch.testing.assert_close(planned.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert plan.capture == "traced"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it frees every custom autograd node early")
@pytest.mark.parametrize("ending", [lambda x, _: (x,), lambda x, states: (x, x * 2, states[1] * 2)])
def test_a_pipeline_asks_for_the_inputs_gradient_and_later_for_the_weights(ending):
    eager, batches = Residual(16, depth=4, ending=ending), torch.randn(2, 1024, 16)
    planned, found = autoremat.optimize(copy.deepcopy(eager), "min", exact=True), []
    for model in eager, planned:
        inputs, postponed = [x.clone().requires_grad_() for x in batches], []
        for x in inputs:
            outputs = list(model(x))
            incoming = [output.detach().sin() for output in outputs]
            postponed.append(stage_backward_input(outputs, incoming, [x], model.parameters())[1])
        assert all(weight.grad is None for weight in model.parameters())
        for groups in postponed:
            stage_backward_weight(model.parameters(), groups)
        found.append([tensor.grad for tensor in (*inputs, *model.parameters())])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert autoremat.get_plan(planned).capture == "traced"


def test_a_backward_pass_cannot_start_from_nowhere_inside_the_step():
    model = autoremat.optimize(Residual(16, depth=2), "min")
    output = model(torch.randn(64, 16))
    node = output.grad_fn.next_functions[0][0]
    with pytest.raises(RuntimeError, match="starts from a node inside"):
        torch.autograd.backward(GradientEdge(node, 0), torch.empty(0))


class Tokens(nn.Module):
    """Returns what a language model does, so that its logits are deferred."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = Residual(16, 2, ending=lambda x, _: x), nn.Linear(16, 2048)

    def forward(self, x):
        hidden = self.trunk(x)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits, x.argmax(1)), logits, hidden


class Scored(nn.Module):
    def __init__(self, net, score):
        super().__init__()
        self.net, self.score = net, score

    def forward(self, x):
        return self.score(*self.net(x))


@pytest.mark.parametrize(
    "score",
    [
        lambda loss, _, hidden: loss + hidden[0, 0],
        lambda _, logits, __: logits.logsumexp(-1).mean(),
    ],
)
def test_compiled_autograd(score):
    eager, x = Scored(Tokens(), score), torch.randn(1024, 16)
    planned, expected = copy.deepcopy(eager), observe(eager, x)
    autoremat.optimize(planned.net, budget_bytes := expected.peak_bytes // 3)
    for _ in range(2):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            ours = observe(planned, x)
        assert_same(ours, expected, rounding=1e-5)
        assert ours.peak_bytes <= budget_bytes
    assert autoremat.get_plan(planned.net).capture == "traced"


@pytest.mark.cpu
def test_a_backward_pass_that_fails_frees_its_tensors_with_the_loss():
    def fail(_):
        raise KeyboardInterrupt

    model, x = autoremat.optimize(Residual(16), "1GiB"), torch.randn(1024, 16)
    model(x).backward()
    model.blocks[5][0].weight.register_hook(fail)

    def step():
        with contextlib.suppress(KeyboardInterrupt):
            model(x).backward()
        torch.ones((), requires_grad=True).backward()  # empties the engine's queue

    assert memory_use(step)[1] < x.nbytes


@pytest.mark.cpu
def test_the_callers_saved_tensor_hooks_still_offload():
    """Also for a model that was traced without them before."""
    eager, x, packed = Residual(16), torch.randn(1024, 16), []
    planned = autoremat.optimize(copy.deepcopy(eager), "1GiB")
    observe(planned, x)

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().numpy().copy()

    hooks = functools.partial(torch.autograd.graph.saved_tensors_hooks, pack, torch.tensor)
    expected, shapes = observe(eager, x, context=hooks), packed.copy()
    for _ in range(2):
        packed.clear()
        ours = observe(planned, x, context=hooks)
        assert_same(ours, expected)
        assert packed == shapes
    assert ours.peak_bytes <= 1.02 * expected.peak_bytes
    observe(planned, x)
    assert autoremat.get_plan(planned).capture == "traced"
