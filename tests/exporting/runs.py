"""Runs the same step eagerly, in a Python export and in a C++ one, and compares what came of it."""

import copy
import importlib.util
import json
import subprocess
import sys
import uuid
from dataclasses import dataclass, field
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import autoremat
from autoremat import exporting
from autoremat.peak import measure_peak_bytes


@dataclass
class Case:
    args: tuple
    kwargs: dict = field(default_factory=dict)
    used: tuple | None = None
    """The outputs that go into the loss. By default, all that can."""
    train: bool = True
    grad: bool = True


def tensors_in(value):
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def load(folder):
    name = f"export_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        spec.loader.exec_module(package)
        return package.load()


def program(folder):
    return json.loads((folder / "program.json").read_text(encoding="utf-8"))


def export_both(model, root, args, kwargs=None, **options):
    """Plans only once, which halves the time that these tests take."""
    covers, cover = [], exporting.cover

    def once(*arguments):
        covers.append(covers[0] if covers else cover(*arguments))
        return covers[0]

    with mock.patch.object(exporting, "cover", once):
        for format in ("python", "libtorch"):
            autoremat.export(model, root / format, args, format, example_kwargs=kwargs, **options)
    return root


def in_python(model, case, seeds):
    """Fills `seeds`, the gradients of the outputs, if it is empty."""
    args, kwargs = copy.deepcopy((case.args, case.kwargs))
    outputs = []

    def step():
        outputs.extend(tensors_in(model(*args, **kwargs)))
        for n, x in enumerate(outputs):
            if x.requires_grad and (case.used is None or n in case.used) and n not in seeds:
                seeds[n] = torch.rand(x.shape, generator=torch.Generator()).to(x.dtype)
        if seeds:
            torch.autograd.backward([outputs[n] for n in seeds], list(seeds.values()))

    model.train(case.train)
    torch.manual_seed(1)
    with torch.set_grad_enabled(case.grad):
        found = {"peak": measure_peak_bytes(step), "random": torch.rand(4)}
    state = model.state_dict()
    found |= {f"output.{n}": x.detach() for n, x in enumerate(outputs)}
    found |= {f"input_grad.{n}": x.grad for n, x in enumerate(tensors_in((args, kwargs)))}
    found |= {f"grad.{name}": x.grad for name, x in model.named_parameters()}
    found |= {f"buffer.{name}": x for name, x in model.named_buffers() if name in state}
    return {name: x for name, x in found.items() if x is not None}


def in_cpp(driver, folder, case, seeds):
    """Raises `ValueError` with the C++ error's message."""
    given = {"train": torch.tensor(case.train), "grad": torch.tensor(case.grad)}
    given |= {f"seed.{n}": seed for n, seed in seeds.items()}
    for n, x in enumerate(tensors_in((case.args, case.kwargs))):
        given[f"input.{n}"] = x.detach().contiguous().clone()
        given |= {f"trainable.{n}": torch.tensor(True)} if x.requires_grad else {}
    path = driver.with_name("case")
    save_file(given, path)
    run(driver, "step", folder, path)
    return load_file(f"{path}.result")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError(done.stderr or f"status {done.returncode}")
    return done.stdout


def require_as_eager(model, root, driver, case, exact=False):
    """Both exports give eager's results inside the budget. Returns eager's peak."""
    seeds = {}
    eager = in_python(autoremat.restore(copy.deepcopy(model)), case, seeds)
    eager_peak_bytes = eager.pop("peak")
    python = in_python(load(root / "python"), case, seeds)
    for found in (python, in_cpp(driver, root / "libtorch", case, seeds)):
        assert 0 < found.pop("peak") <= program(root / "python")["budget_bytes"]
        assert found.keys() == eager.keys()
        for name, x in eager.items():
            error = 0 if exact or not x.is_floating_point() else 1e-4 * max(x.abs().max(), 0.1)
            torch.testing.assert_close(found[name], x, rtol=0, atol=float(error), msg=name.__add__)
    return eager_peak_bytes
