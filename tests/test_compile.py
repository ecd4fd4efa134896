"""`compile=True`, and `optimize` together with `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, observe
from torch import nn

import autoremat

ROUNDING = 1e-4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + F.dropout(self.down(F.silu(gate) * value), 0.1)


class Net(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x).square().mean()


@pytest.fixture
def x():
    return torch.randn(1024, 32)


@pytest.fixture
def compilations(monkeypatch):
    from autoremat.compat import _inductor

    made, compile_for = [], _inductor.compile_for
    monkeypatch.setattr(_inductor, "compile_for", lambda *a: made.append(1) or compile_for(*a))
    return made


def is_fused(plan):
    return any(op.name.startswith("fused") for op in plan.problem.ops)


@pytest.mark.parametrize(("budget", "share"), [("1GiB", 1), ("50%", 0.5), ("min", 0.3)])
def test_fused_steps_match_eager_with_its_dropout_masks(budget, share, x):
    plan, ours, eager = check(Net(), budget, x, rounding=ROUNDING, compile=True)
    assert is_fused(plan)
    assert ours <= share * eager


def test_recomputation_changes_no_bit(x):
    model = Net()
    loose, tight = (
        autoremat.optimize(copy.deepcopy(model), budget, (x,), compile=True, exact=True)
        for budget in ("1GiB", "50%")
    )
    assert_same(observe(tight, x), observe(loose, x))
    assert (
        autoremat.get_stats(tight).ops_recomputed > 0 == autoremat.get_stats(loose).ops_recomputed
    )


def test_more_blocks_compile_nothing_more(x, compilations):
    autoremat.analyze(Net(6), "1GiB", (x,), compile=True)
    compilations.clear()
    assert is_fused(autoremat.analyze(Net(18), "1GiB", (x,), compile=True))
    assert not compilations


def test_changing_shapes_share_their_kernels(compilations):
    plain = Net()
    model = autoremat.optimize(copy.deepcopy(plain), "1.5MiB", compile=True)
    for number, rows in enumerate((1024, 700, 1100, 900)):
        x = torch.randn(rows, 32)
        observe(model, x)
        ours = observe(model, x)
        assert_same(ours, observe(plain, x), ROUNDING)
        assert ours.peak_bytes <= 1.5 * 2**20
        assert number < 2 or not compilations
        compilations.clear()
    assert is_fused(autoremat.get_plan(model))


class Scaled(nn.Module):
    """A backward kernel derives `x * scale` again. It reads the norm's weight as eager does."""

    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.randn(32)), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm((x * self.scale).sin()).square().mean()


def test_an_edit_through_data_is_an_error_only_if_a_kernel_derives_from_it(x):
    def gradients(model, name):
        loss = model(x.requires_grad_())
        model.get_parameter(name).data.mul_(2)
        return torch.autograd.grad(loss, list(model.parameters()))

    plain = Scaled()
    model = autoremat.optimize(copy.deepcopy(plain), "1GiB", compile=True)
    torch.testing.assert_close(gradients(model, "norm.weight"), gradients(plain, "norm.weight"))
    with pytest.raises(RuntimeError, match=r"through `\.data`"):
        gradients(model, "scale")


def test_a_kernel_compiles_for_new_sizes_inside_a_region(x):
    """Regions run below autograd, where Inductor could not trace."""

    def fused(x):
        return [x.t().sin()]

    from autoremat.compat import _inductor, _torch

    with _torch.untracked():
        graph = torch.fx.symbolic_trace(fused)
        _, function = _inductor.compile_for(graph, lambda: [torch.empty(1024, 32)], (), False)
    torch.testing.assert_close(list(function([x])), fused(x))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(True)) for _ in "1234"]
        self.stages = nn.Sequential(*(layer for stage in stages for layer in stage))

    def forward(self, x):
        return self.stages(x).flatten(1)[:, ::3].sum()


def test_batch_norm_updates_its_statistics_once():
    plan, _, _ = check(
        Convolutions(), "min", torch.randn(8, 8, 32, 32), rounding=1e-3, compile=True
    )
    assert is_fused(plan)


class Strided(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv, self.head = nn.Conv2d(4, 4, 1), head

    def forward(self, x):
        return self.head(self.conv(x)).square().mean()


def written_through_a_reshape(y):
    y.flatten(1).mul_(2)
    return y


@pytest.mark.parametrize("head", [F.dropout, lambda y: y.view(2, -1), written_through_a_reshape])
def test_images_keep_their_strides_where_those_matter(head):
    plan, _, _ = check(Strided(head), "1GiB", torch.randn(2, 4, 8, 8), rounding=1e-5, compile=True)
    assert plan.capture == "traced"


class LossAndFeatures(Net):
    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(32, 2)

    def forward(self, x):
        features = self.blocks(x)
        return features.square().mean(), self.probe(features)


class Using(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.uses_probe = net, False

    def forward(self, x):
        loss, probed = self.net(x)
        return loss + probed.square().mean() if self.uses_probe else loss


def test_outputs_beside_the_loss_compile_also_once_one_is_used(x):
    plain = Using(LossAndFeatures())
    model = copy.deepcopy(plain)
    autoremat.optimize(model.net, "50%", (x,), compile=True)
    budget_bytes = autoremat.get_plan(model.net).budget_bytes

    def step_matches():
        ours = observe(model, x)
        assert_same(ours, observe(plain, x), ROUNDING)
        assert ours.peak_bytes <= budget_bytes + 4 * 2 * 4 * len(x)  # and the outer loss's own

    step_matches()
    assert is_fused(autoremat.get_plan(model.net))
    assert model.net.probe.weight.grad is None
    model.uses_probe = plain.uses_probe = True
    step_matches()
    step_matches()
    assert is_fused(autoremat.get_plan(model.net))


@pytest.mark.parametrize("order", ["compile last", "compile first", "in place"])
def test_torch_compile_keeps_the_plan(order, x):
    plain = Net()
    model = copy.deepcopy(plain)
    if order == "compile last":
        model = torch.compile(autoremat.optimize(model, "50%"))
    elif order == "compile first":
        model = autoremat.optimize(torch.compile(model), "50%")
    else:
        autoremat.optimize(model, "50%").compile()
    observe(model, x)
    ours, eager = observe(model, x), observe(plain, x)
    torch.testing.assert_close([*ours.gradients.values()], [*eager.gradients.values()])
    assert is_fused(autoremat.get_plan(model)) == (order == "compile first")
    assert ours.peak_bytes <= autoremat.get_plan(model).budget_bytes <= 0.51 * eager.peak_bytes


def test_a_full_graph_compile_says_what_to_call(x):
    model = autoremat.optimize(Net(), "50%")
    with pytest.raises(RuntimeError, match=r"compile=True\) in place of torch.compile"):
        torch.compile(lambda: 2 * model(x), fullgraph=True)()
