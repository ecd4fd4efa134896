"""The examples of export and of C++ checkpointing, against eager and against their budgets."""

import copy
import re
from pathlib import Path

import alexnet
import encoder
import pytest
import steps
import torch
import walsh_hadamard
from exporting.runs import Case, export_both, in_python, load, program, require_as_eager, run
from safetensors.torch import load_file

import autoremat


def require_saving(comparison, error=0):
    assert comparison.gradient_difference <= error
    assert comparison.peak_bytes <= comparison.budget_bytes < 0.85 * comparison.eager_peak_bytes


def require_training(model, loss_of, folder, train_program):
    """`train` keeps to the budget, and `model` gets from it the weights that eager would reach."""
    eager = autoremat.restore(copy.deepcopy(model))
    eager.load_state_dict(load_file(folder / "weights.safetensors"))
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.01)
    torch.manual_seed(0)
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(eager).backward()
        optimizer.step()

    rows = re.findall(r"peak (\d+) of (\d+)", steps.train_in_cpp(model, folder, train_program))
    budget_bytes = autoremat.get_plan(model).budget_bytes
    assert [0 < int(peak) <= int(budget) == budget_bytes for peak, budget in rows] == [True] * 5
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_checkpoint_in_cpp(tmp_path):
    source = Path(steps.__file__).with_name("cpp_checkpoint")
    log = run(steps.build(source, "checkpoint", tmp_path))
    eager_bytes, peak_bytes, difference = map(float, re.findall(r": (\S+)", log))
    assert peak_bytes < 0.65 * eager_bytes
    assert difference == 0


def test_encoder(tmp_path, driver, train_program):
    tokens = encoder.batch()
    model = autoremat.optimize(encoder.Encoder(), encoder.BUDGET, (tokens,))
    export_both(model, tmp_path, tokens)
    require_as_eager(model, tmp_path, driver, Case((tokens,)))
    require_saving(steps.compare_with_eager(model, lambda each: each(tokens).square().mean()), 1e-6)
    require_training(
        model, lambda each: each(tokens).square().mean(), tmp_path / "libtorch", train_program
    )
    assert not model.embedding.weight[0].any()


def test_alexnet(tmp_path, driver, train_program):
    inputs = alexnet.batch()
    model = autoremat.optimize(alexnet.AlexNet(), alexnet.BUDGET, inputs)
    export_both(model, tmp_path, inputs)
    require_as_eager(model, tmp_path, driver, Case(inputs, used=(1,)))
    require_as_eager(model, tmp_path, driver, Case(alexnet.batch(5)))
    require_saving(steps.compare_with_eager(model, lambda each: each(*inputs)[1]), error=1e-6)
    require_training(model, lambda each: each(*inputs)[1], tmp_path / "libtorch", train_program)
    assert alexnet.error_for_grey_images(tmp_path / "libtorch", train_program) == (
        "The input `images` of AlexNet, read by aten::convolution in `features.0`, "
        "has shape [12, 1, 224, 224], and must have shape [12, 3, 224, 224].\n"
    )


def test_walsh_hadamard_with_slices(tmp_path, driver):
    require_saving(walsh_hadamard.compare(walsh_hadamard.with_slices))
    model, x = walsh_hadamard.Network(walsh_hadamard.with_slices, 4, 3), torch.randn(4096, 4)
    export_both(model, tmp_path, x, budget="min")
    require_as_eager(model, tmp_path, driver, Case((x[:100],)), exact=True)


def test_walsh_hadamard_as_an_operator(tmp_path, driver):
    transform, x = walsh_hadamard.compile_operator(tmp_path), torch.randn(4096, 32)
    assert torch.equal(transform(x), walsh_hadamard.with_slices(x))
    require_saving(walsh_hadamard.compare(transform))

    model, case = walsh_hadamard.Network(transform), Case((x,))
    export_both(model, tmp_path, x, budget="60%")
    found = in_python(load(tmp_path / "python"), case, {})
    assert torch.equal(found["grad.scales"], in_python(model, case, {})["grad.scales"])
    assert found["peak"] <= program(tmp_path / "python")["budget_bytes"]
    with pytest.raises(ValueError, match=r"lacks the operator hadamard::transform in .* Link"):
        run(driver, "module_weights", tmp_path / "libtorch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRIVER_LIBRARY", str(tmp_path / "hadamard.so"))
        require_as_eager(model, tmp_path, driver, case, exact=True)
