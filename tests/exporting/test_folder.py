"""What `export` writes, what it refuses, and what it leaves alone."""

import json
import random
import shutil
import sys

import pytest
import torch
from exporting.networks import Around
from exporting.runs import Case, export_both, load, program, require_as_eager, run
from torch import nn

import autoremat

X = torch.ones(1, 4)

_WITHOUT_AUTOREMAT = """
import sys
sys.modules.update(dict.fromkeys(["autoremat", "ortools", "networkx"]))
sys.path.insert(0, sys.argv[1])
import torch, moved
model = moved.load()
model(torch.ones(1, 4)).sum().backward()
print(model.get_parameter("linear.bias").grad.tolist())
"""


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    model = Around(lambda self, x: self.linear(x))
    return export_both(model, tmp_path_factory.mktemp("linear"), X, budget="1MiB")


def test_the_package_trains_without_autoremat_after_a_move(linear, tmp_path):
    folder = shutil.copytree(linear / "python", tmp_path / "moved")
    assert {file.suffix for file in folder.iterdir()} == {".py", ".json", ".safetensors"}
    assert not any(str(linear).encode() in file.read_bytes() for file in folder.iterdir())
    assert run(sys.executable, "-c", _WITHOUT_AUTOREMAT, tmp_path) == "[1.0, 1.0, 1.0, 1.0]\n"


def test_inputs_that_take_the_other_branch_are_refused(tmp_path):
    model = Around(lambda self, x, mask: self.linear(x).sin() if mask.all() else self.linear(x))
    mask = torch.ones(1, dtype=torch.bool)
    exported = load(autoremat.export(model, tmp_path / "python", (X, mask), budget="1MiB"))
    assert torch.equal(exported(X, mask), model(X, mask))
    with pytest.raises(ValueError, match="take another branch"):
        exported(X, ~mask)


def test_module_names_stay_text(tmp_path, driver):
    name = 'a"""\\\nraise SystemExit #\r é😀'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    model.add_module("class", nn.Linear(4, 4))
    export_both(model, tmp_path, X, budget="min")
    path = tmp_path / "libtorch" / "program.json"
    path.write_text(json.dumps(program(path.parent), indent=2))  # as another tool would save it
    require_as_eager(model, tmp_path, driver, Case((X,)), exact=True)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("program.json", lambda data: data[:500], "program.json is damaged"),
        ("program.json", lambda data: data.replace(b'on": 1', b'on": 2', 1), "has version 2"),
        ("program.json", lambda data: data.replace(b'"plans"', b'"plots"'), '"plans" is missing'),
        ("weights.safetensors", lambda data: data[:-4], "cut short"),
        ("weights.safetensors", lambda data: b"not safetensors", "no safetensors file"),
        ("weights.safetensors", lambda data: data.replace(b"bias", b"BIAS"), "no `linear.bias`"),
    ],
)
def test_cpp_names_a_damaged_file(linear, driver, tmp_path, file, damage, message):
    path = shutil.copytree(linear / "libtorch", tmp_path / "copy") / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        run(driver, "module_weights", path.parent)


def count(self, x):
    self.calls += 1
    return self.linear(x) * self.calls


def rebind(self, x):
    self.average = (self.average + x.mean()) / 2
    return self.linear(x)


def carry(self, x):
    self.carried = self.linear(x if self.carried is None else x + self.carried).detach()
    return self.linear(self.carried)


@torch.library.custom_op("autoremat_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
STRANGER = nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (count, "assigns to `calls`"),
        (carry, "assigns to `carried`"),
        (rebind, "assigns to `average`"),
        (lambda self, x: self.linear(x) * random.random(), "Python's random module"),
        (
            lambda self, x: self.linear(x) if x.sum() > 0 else x,
            r"branches on the values in a tensor \(.*test_folder.py:\d+",
        ),
        (lambda self, x: self.linear(x[:, :3]), "it raises RuntimeError"),
        (lambda self, x: STRANGER(x), "not among its parameters"),
        (lambda self, x: self.linear(doubled(x)), "doubled, which is implemented in Python"),
        (lambda self, x: self.linear(x) if self.training else x[x > 0], "in eval mode"),
    ],
)
def test_a_refusal_gives_the_reason_and_leaves_nothing(tmp_path, forward, reason):
    model = Around(forward)
    model.calls, model.carried = 0, None
    model.register_buffer("average", torch.zeros(()))
    with pytest.raises(ValueError, match=f"Cannot export Around: .*{reason}"):
        autoremat.export(model, tmp_path / "new" / "folder", X, "libtorch", "min")
    assert not any(tmp_path.iterdir())
    assert (model.calls, model.average, model.training) == (0, 0, True)


def test_assignments_that_carry_no_state_are_no_obstacle(tmp_path, driver):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        self.steps += 1
        self.latest = self.linear(x + self.table).detach()
        print("called")
        return self.linear(self.latest) * self.steps.clone()

    model = Around(forward, linear=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    model.table = model.latest = None
    model.register_buffer("steps", torch.zeros(()))
    export_both(model, tmp_path, X, budget="min")
    require_as_eager(model, tmp_path, driver, Case((X,)), exact=True)


def test_weights_tied_through_their_data_are_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"`0\.weight` and `1\.weight` are two tensors"):
        autoremat.export(model, tmp_path, X, budget="min")


def test_a_budget_too_small_says_what_would_do(tmp_path):
    model, x = nn.Linear(4, 4096), torch.ones(4, 4)
    with pytest.raises(autoremat.BudgetError) as caught:
        autoremat.export(model, tmp_path, x, budget="20kB")
    autoremat.export(model, tmp_path, x, budget=caught.value.minimum_bytes)
    assert program(tmp_path)["budget_bytes"] == caught.value.minimum_bytes


def test_the_budget_is_that_of_optimize_which_stays_in_force(tmp_path):
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="needs a budget"):
        autoremat.export(model, tmp_path, X)
    forward = autoremat.optimize(model, "3MiB").forward
    assert program(autoremat.export(model, tmp_path, X))["budget_bytes"] == 3 << 20
    assert model.forward is forward


def test_a_layer_held_in_eval_mode_and_the_models_hooks_are_exported(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval())
    model.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    autoremat.export(model, tmp_path, X, budget="min")
    assert not model[1].training
    assert torch.equal(load(tmp_path)(X), model(X))


def test_sizes_that_cannot_be_served_are_announced(tmp_path, caplog):
    model, x = Around(lambda self, x: sum(self.linear(row) for row in x)), torch.ones(12, 4)
    autoremat.export(model, tmp_path, x, budget="min")
    assert "takes no batch of 1 to 10 in train mode" in caplog.text
    with pytest.raises(ValueError, match="differs for each batch size"):
        load(tmp_path)(x[:3])


@pytest.mark.parametrize("occupied", ["folder", "folder/notes.txt"])
def test_nothing_of_the_users_is_replaced(tmp_path, occupied):
    (tmp_path / occupied).parent.mkdir(exist_ok=True)
    (tmp_path / occupied).write_text("mine")
    with pytest.raises(FileExistsError, match="name another folder"):
        autoremat.export(nn.Linear(4, 4), tmp_path / "folder", X, budget="min")
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "onnx"}, ValueError, '"python" or "libtorch"'),
        ({"model": torch.sin}, TypeError, "Only an nn.Module"),
        ({"model": nn.Linear(4, 4, device="meta")}, ValueError, "meta device"),
        ({"example_inputs": (X, X)}, TypeError, "too many positional"),
        ({"example_inputs": object()}, TypeError, "`input` is a object"),
        ({"example_inputs": X[:0]}, ValueError, "no tensor with samples"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    usual = {"model": nn.Linear(4, 4), "folder": tmp_path, "example_inputs": X, "budget": "min"}
    with pytest.raises(error, match=message):
        autoremat.export(**usual | arguments)
