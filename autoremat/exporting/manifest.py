"""Describes an export as JSON, which both runtimes read.

Regions refer to their operands by place in one list: the batch size, the inputs, the weights.
A later version may add fields, but must go on reading what this one writes.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, fx, nn

from autoremat.codegen.regions import Region, rewrite
from autoremat.codegen.unused import origins
from autoremat.compat._torch import OpOverload
from autoremat.errors import Untraceable, module_phrase
from autoremat.exporting.cover import Cover, Planned, updated_then_read
from autoremat.exporting.examples import order_of
from autoremat.exporting.naming import name_variables
from autoremat.exporting.python_files.runtime import VERSION
from autoremat.ir.calls import Ref, Value
from autoremat.ir.emit import Emitter
from autoremat.ir.step import INCOMING, Step, evaluator
from autoremat.passes.tidy import deciding

Json = dict[str, Any]

_LONGEST_LINE = 600


@dataclass(frozen=True)
class Contents:
    """What goes into a folder of either format."""

    manifest: Json
    functions: list[dict[fx.GraphModule, str]]
    """For each plan, its modules and their function names. A loop's body precedes the loop."""
    weights: dict[str, Tensor]
    constants: dict[str, Tensor]
    examples: dict[str, Tensor]
    device: torch.device

    def nodes(self) -> Iterator[fx.Node]:
        for module in itertools.chain(*self.functions):
            yield from module.graph.nodes

    def operators(self) -> set[OpOverload]:
        return {node.target for node in self.nodes() if isinstance(node.target, OpOverload)}

    def write_shared(self, folder: Path, manifest: Json) -> None:
        (folder / "program.json").write_text(_json_text(manifest) + "\n", encoding="utf-8")
        write_tensors(folder / "weights.safetensors", self.weights)
        write_tensors(folder / "constants.safetensors", self.constants)


def describe(model: nn.Module, cover: Cover) -> Contents:
    examples = cover.examples
    operands = _Operands(model, list(examples.tensors))
    plans = [_Plan(planned, operands) for planned in cover.plans]
    batched = dict.fromkeys(examples.batched, examples.batch_dim)
    manifest = {
        "version": VERSION,
        "model": type(model).__name__,
        "torch": torch.__version__,
        "budget_bytes": cover.budget_bytes,
        "batch_size": examples.batch_size,
        "positional": examples.positional,
        "fixed": {name: x for name, x in examples.named.items() if not isinstance(x, Tensor)},
        "inputs": [
            _tensor(name, x, batched.get(name))
            | {"order": order_of(x), "reader": _first_reader(cover.plans[0], name)}
            for name, x in examples.tensors.items()
        ],
        "weights": operands.weights,
        "gaps": [
            {"modes": [gap.mode], "batches": _ranges(gap.batches), "reason": gap.reason}
            for gap in cover.gaps
        ],
        "plans": [plan.json for plan in plans],
    }
    functions, device = [plan.functions for plan in plans], cover.plans[0].trace.joint.step.device
    return Contents(
        manifest, functions, operands.state, operands.constants, examples.tensors, device
    )


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write the weights. A tied one is stored under each name, as `load_state_dict` expects."""
    seen: set[torch.UntypedStorage] = set()
    apart = {}
    for name, tensor in tensors.items():
        shared = tensor.untyped_storage() in seen
        seen.add(tensor.untyped_storage())
        apart[name] = tensor.detach().to("cpu", copy=shared).contiguous()
    path.touch()
    mode = path.stat().st_mode
    save_file(apart, path, {"format": "pt"})
    path.chmod(mode)  # safetensors makes a file that only its owner can read


class _Operands:
    """Numbers the operands that regions refer to, and collects the weights among them."""

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        self.input_names = input_names
        self.weights: list[Json] = []
        self.state: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self._places: dict[Tensor, int] = {}
        self._names: dict[int, str] = {}
        persistent = model.state_dict(keep_vars=True)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._add(name, parameter, "parameter")
        for name, buffer in model.named_buffers(remove_duplicate=False):
            self._add(name, buffer, "buffer" if name in persistent else "constant")

    def index(self, operand: Any) -> int:
        if isinstance(operand, str):
            return 1 + self.input_names.index(operand)
        if not isinstance(operand, Tensor):
            return 0
        if operand not in self._places:
            if operand.requires_grad:
                raise Untraceable(
                    f"it trains a tensor of shape {list(operand.shape)} that is not among its "
                    "parameters. Register that tensor, or its module, on the model"
                )
            self._add(f".{len(self.constants)}", operand, "constant")  # no module has such a name
        return 1 + len(self.input_names) + self._places[operand]

    def _add(self, name: str, tensor: Tensor, kind: str) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            raise Untraceable(f"its weight `{name}` is uninitialized or sparse")
        (self.constants if kind == "constant" else self.state)[name] = tensor
        if tensor in self._places:
            self.weights[self._places[tensor]]["aliases"].append(name)
            return
        if tensor.numel() and (first := self._names.setdefault(tensor.data_ptr(), name)) != name:
            raise Untraceable(
                f"`{first}` and `{name}` are two tensors in the same memory. "
                "Tie them by making them one parameter"
            )
        self._places[tensor] = len(self.weights)
        details = {"kind": kind, "strides": tensor.stride(), "aliases": []}
        self.weights.append(_tensor(name, tensor) | details)


class _Plan:
    def __init__(self, planned: Planned, operands: _Operands) -> None:
        lowering, traced = planned.choice.lowering, planned.trace
        self.step = step = lowering.step
        program = rewrite(lowering, planned.choice.solution.schedule, exported=True)
        self.places = [operands.index(x) for x in (*traced.operands, *program.constants)]
        self.names = ["batch_size", *operands.input_names, *(w["name"] for w in operands.weights)]
        self.origins = origins(step)
        self.functions: dict[fx.GraphModule, str] = {}
        written = {before for call in step.calls for before, _ in call.writes}
        gradients = {call.args[0]: call.makes[0] for call in step.calls if call.func is INCOMING}
        batches, whole = _ranges(planned.batches), traced.joint.step
        self.json = {
            "name": "_".join([*planned.modes, "up_to", str(batches[-1][1])]),
            "modes": planned.modes,
            "batches": batches,
            "peak_bytes": planned.choice.solution.peak_bytes,
            "device": str(step.device),
            "threads": torch.get_num_threads() if step.device.type == "cpu" else 0,
            "notes": step.notes,
            "result": traced.outline,
            "returned": traced.returned,
            "forward_only": planned.forward_only,
            "bystanders": step.bystanders,
            "kept_outputs": program.kept_outputs,
            "copied": self._places_of(lowering.protection.copied | updated_then_read(step)),
            "written": self._places_of(written),
            "incoming": [
                {"output": index, "key": key, "order": _order(gradients[index], lowering.sizes)}
                for index, key in program.incoming.items()
            ],
            "branches": [
                self._region(_condition(whole, condition, f"condition_{n}")) | {"outcome": outcome}
                for n, (condition, outcome) in enumerate(whole.branches)
            ],
            "forward": self._region(program.forward),
            "backward": list(map(self._region, program.backward)),
        }

    def _places_of(self, values: Any) -> list[int]:
        return [self.places[i] for i, x in enumerate(self.step.inputs) if x in values]

    def _region(self, region: Region) -> Json:
        for body in (x for x in region.module.children() if x not in self.functions):
            assert isinstance(body, fx.GraphModule)
            name_variables(body, ())
            self.functions[body] = type(body).__name__
        name = self.functions[region.module] = type(region.module).__name__
        reads = [self.places[index] for index in region.reads]
        name_variables(region.module, [self.names[place] for place in reads])
        gradients = {index: self.step.gradients[index].value for index in region.delivers}
        return {
            "function": name,
            "reads": reads,
            "delivers": [
                {"operand": self.places[i], "outputs": sorted(self._origins(gradients[i]))}
                for i in region.delivers
            ],
        }

    def _origins(self, gradient: Value) -> frozenset[int]:
        """The outputs that a gradient comes from. A constant one counts as from all of them."""
        return self.origins.get(gradient) or frozenset().union(*self.origins.values())


def _condition(step: Step, condition: Ref, name: str) -> Region:
    """A region that computes the condition of a branch on data."""
    handles, reads = [*step.inputs, *step.constants], []

    def fetch(handle: Any) -> fx.Node:
        reads.append(handles.index(handle))
        return emitter.graph.placeholder(f"in_{reads[-1]}")

    emitter = Emitter(fetch)
    emitter.graph.placeholder("kept")
    for call in deciding(step, [condition]):
        emitter.run(call)
    return Region(emitter.module((emitter.operand(condition),), name), tuple(reads))


def _tensor(name: str, tensor: Tensor, batch_dim: int | None = None) -> Json:
    return {
        "name": name,
        "shape": [None if dim == batch_dim else size for dim, size in enumerate(tensor.shape)],
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": str(tensor.device),
        "trainable": tensor.requires_grad,
    }


def _first_reader(planned: Planned, name: str) -> str:
    """The first operator that reads an input, to be named if the input has a wrong shape."""
    step = planned.trace.joint.step
    pairs = zip(step.inputs, planned.trace.operands, strict=True)
    values = {value for value, operand in pairs if isinstance(operand, str) and operand == name}
    for call in step.calls:
        if isinstance(call.func, OpOverload) and not values.isdisjoint(call.reads):
            return f"{call.func.name()} in {module_phrase(call.module)}"
    return ""


def _order(value: Value, sizes: Any) -> list[int]:
    strides = value.layout.at(evaluator(sizes)).strides
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _ranges(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last number of each consecutive run."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1]) for run in (list(group) for _, group in runs)]


def _json_text(value: Any, indent: str = "") -> str:
    """JSON with each short record, such as a call, on a line of its own."""
    text, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(text) <= _LONGEST_LINE:
        return text
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_json_text(item, inner)}" for key, item in value.items()]
    elif isinstance(value, list) and isinstance(value[0], dict):
        lines = [_json_text(item, inner) for item in value]
    else:
        return text
    return f"{text[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{text[-1]}"
