"""The budget holds however a library reaches the model: its `forward`, a wrapper or a submodule."""

import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        blocks = (
            nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16)) for _ in "abcdef"
        )
        self.backbone, self.head = nn.Sequential(*blocks), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.backbone(x)).mean()


class Tutor:
    """Runs the model twice for one loss."""

    def __init__(self, model):
        self.model = model

    def compute_loss(self, model, inputs):
        return model(inputs) * model(2 * inputs)


def doubled(self, x):
    """Like TRL's fused head, this never calls the `forward` that it replaces."""
    return 2 * self.head(self.backbone(x)).mean()


@pytest.fixture
def x():
    return torch.randn(512, 16)


def step(model, loss):
    model.zero_grad()
    peak_bytes = measure_peak_bytes(lambda: loss(model).backward())
    return [parameter.grad for parameter in model.parameters()], peak_bytes


def assert_same_at_half(loss, alter=lambda model: None):
    """`alter` is what a library does to the model after `optimize`."""
    alter(eager := Net())
    expected, eager_bytes = step(eager, loss)
    alter(model := autoremat.optimize(Net(), eager_bytes // 2, exact=True))
    for _ in range(2):
        gradients, peak_bytes = step(model, loss)
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
        assert peak_bytes <= eager_bytes // 2
    return model


def test_a_forward_that_is_assigned_later_is_planned(x, capture):
    def replace(model):
        model.forward = types.MethodType(doubled, model)

    model = assert_same_at_half(lambda model: model(x), replace)
    assert autoremat.get_plan(model).model == "Net"
    assert autoremat.restore(model).forward.__func__ is doubled


def test_a_forward_that_is_made_anew_for_each_call_is_planned(x, capture):
    def redirected(model):
        original = model.forward

        def once(x):
            model.forward = original
            return doubled(model, x)

        model.forward = once
        return model(x)

    model = assert_same_at_half(redirected)
    assert torch.equal(model(x), Net()(x))


@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_a_backbone_that_is_called_directly_is_planned(x, call):
    model = assert_same_at_half(lambda model: getattr(model.backbone, call)(x).mean())
    assert autoremat.get_plan(model).model == "Sequential"
    assert autoremat.get_stats(model).steps == 2


def test_a_backbone_that_cannot_fit_is_refused(x):
    with pytest.raises(autoremat.BudgetError):
        autoremat.optimize(Net(), "10kB").backbone(x)


def test_keep_follows_into_a_backbone(x):
    loose, kept = (autoremat.optimize(Net(), "min", keep=keep) for keep in (None, "backbone.*"))
    for model in loose, kept:
        model.backbone(x).sum().backward()
    assert autoremat.get_stats(kept).ops_recomputed == 0 < autoremat.get_stats(loose).ops_recomputed


@pytest.mark.parametrize("wrapper", [types.MethodType, functools.partial])
def test_modules_keep_their_names_beneath_wrappers(x, wrapper, capture):
    """Dynamo named them after the path through the wrapper, so `keep=` matched nothing."""
    model = autoremat.optimize(Net(), "min")
    model.forward = wrapper(doubled, model)
    model(x).backward()
    names = {op.module for op in autoremat.get_plan(model).problem.ops}
    assert {"backbone.5.0", "head"} <= names <= dict(model.named_modules()).keys()


def test_a_trainers_whole_loss_is_one_step(x, capture):
    eager = Tutor(Net())
    expected, eager_bytes = step(eager.model, lambda model: eager.compute_loss(model, x))
    tutor = autoremat.optimize(Tutor(Net()), eager_bytes // 4, exact=True)
    gradients, peak_bytes = step(tutor.model, lambda model: tutor.compute_loss(model, x))
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert peak_bytes <= eager_bytes // 4
    assert autoremat.get_stats(tutor).steps == 1
    assert autoremat.get_plan(tutor.model) is autoremat.get_plan(tutor)
    assert vars(autoremat.restore(tutor)).keys() == {"model"}


def test_restore_leaves_every_module_as_it_was(x):
    model = autoremat.optimize(Net(), "min")
    model(x).backward()
    for ours, plain in zip(autoremat.restore(model).modules(), Net().modules(), strict=True):
        assert vars(ours).keys() == vars(plain).keys()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_plans_its_own_backbone(x, clone):
    model = autoremat.optimize(Net(), "50%")
    twin = clone(model)
    twin.backbone(x).sum().backward()
    assert autoremat.get_stats(twin).ops_recomputed > 0 == autoremat.get_stats(model).steps
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_backbone_is_copied_without_its_model():
    model = autoremat.optimize(Net(), "50%")
    assert b"autoremat" not in pickle.dumps(model.backbone)


def test_a_replaced_backbone_is_freed():
    model = autoremat.optimize(Net(), "50%")
    old, model.backbone = weakref.ref(model.backbone), nn.Identity()
    gc.collect()
    assert old() is None


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.layer(x).tanh()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_compiles_the_original_model():
    model = nn.Sequential(Scriptable(), Scriptable())
    x = torch.randn(4, 8)
    expected = model(x)
    autoremat.optimize(model, "min")(x).sum().backward()
    assert torch.equal(torch.jit.script(model)(x), expected)
