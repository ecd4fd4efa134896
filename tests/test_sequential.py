import copy

import closures
import pytest
import steps
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


def test_closures_train_as_in_eager_and_are_counted(capture):
    layers, x = closures.network(), torch.randn(2048, 64)
    layers(x).backward()
    comparison = steps.compare_with_eager(layers, lambda each: each(x))
    assert comparison.gradient_difference == 0
    assert comparison.peak_bytes <= comparison.budget_bytes < 0.45 * comparison.eager_peak_bytes
    stats = layers.get_stats()
    assert stats == autoremat.get_stats(layers)
    assert (stats.steps, stats.held_bytes) == (2, 0)
    assert stats.ops_recomputed >= stats.regions_recomputed > 0


def test_a_backward_pass_after_clearing_says_why_it_fails(capture):
    layers, x = closures.network(), torch.randn(2048, 64)
    layers(x).backward()
    loss = layers(x)
    assert 0 < layers.get_stats().held_bytes <= autoremat.get_plan(layers).budget_bytes
    layers.clear_checkpoints()
    assert layers.get_stats().held_bytes == 0
    with pytest.raises(RuntimeError, match=r"clear_checkpoints\(\) dropped"):
        loss.backward()
    layers(x).backward()


def test_weights_that_a_function_closes_over_get_their_gradients():
    weight, x = torch.randn(32, 32, requires_grad=True), torch.randn(2048, 32)
    layers = autoremat.CheckpointedSequential("min")
    for _ in range(8):
        layers.add_layer(lambda h: (h @ weight / 8).sin().tanh())
    layers(x).sum().backward()
    found = []
    for each in (autoremat.restore(copy.deepcopy(layers)), layers):
        weight.grad = None
        found.append((measure_peak_bytes(lambda f=each: f(x).sum().backward()), weight.grad))
    assert torch.equal(found[0][1], found[1][1])
    assert found[1][0] < found[0][0] / 2


def test_a_layer_added_after_a_step_or_twice_takes_part():
    linear, x = nn.Linear(4, 4), torch.randn(8, 4)
    layers = autoremat.CheckpointedSequential("1MiB").add_layer(linear)
    assert torch.equal(layers(x), linear(x))
    layers.add_layer(torch.tanh).add_layer(linear)
    assert torch.equal(layers(x), linear(linear(x).tanh()))
    assert list(layers.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert (len(layers), layers[-1]) == (3, linear)


def test_it_can_be_exported(tmp_path):
    layers = autoremat.CheckpointedSequential("1MiB").add_layer(nn.Linear(4, 4))
    folder = autoremat.export(layers.add_layer(closures.ripple(2)), tmp_path, torch.ones(1, 4))
    assert "aten.sin" in (folder / "train_eval_up_to_1.py").read_text()


@pytest.mark.parametrize("layer", [nn.ReLU, 3, None])
def test_what_is_no_layer_is_refused(layer):
    with pytest.raises(TypeError, match=r"must be an nn\.Module or a function"):
        autoremat.CheckpointedSequential("1MiB").add_layer(layer)


def test_a_bad_budget_is_refused_at_once():
    with pytest.raises(ValueError, match="8GiB"):
        autoremat.CheckpointedSequential(8)
