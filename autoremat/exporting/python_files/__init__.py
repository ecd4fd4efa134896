"""A model that trains inside a memory budget. It needs only torch and safetensors.

    model = load()
    model(x).sum().backward()

program.json describes the inputs, the weights and the plans. Each plan's code is in the file that
bears its name.
"""

import importlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from .runtime import Module, require_supported


def load() -> torch.nn.Module:
    """A new copy of the model in training mode, with the weights in this folder."""
    folder = Path(__file__).parent
    program = json.loads((folder / "program.json").read_text(encoding="utf-8"))
    require_supported(program)
    for plan in program["plans"]:
        code = importlib.import_module(f"{__name__}.{plan['name']}")
        for region in (*plan["branches"], plan["forward"], *plan["backward"]):
            region["function"] = getattr(code, region["function"])
    stored = load_file(folder / "weights.safetensors") | load_file(folder / "constants.safetensors")
    return Module(program, stored)
