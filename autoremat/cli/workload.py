"""Builds the model and the inputs that the command line describes, on the right device."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.api import BudgetLike, analyze
from autoremat.capture.weightless import has_no_weights, weights_up_to
from autoremat.cli.factories import from_factory
from autoremat.cli.failure import InputError, blaming
from autoremat.cli.hubs import HUBS, Stock, with_lora
from autoremat.cli.inputs import Spec, describe, parse_dtype, parse_spec, tensors
from autoremat.cli.options import Request, split_target
from autoremat.compat._torch import tree_map_only
from autoremat.compat.reachable import weights_of
from autoremat.cost.devices import roofline_named
from autoremat.plan.plan import Plan
from autoremat.planning.job import Job
from autoremat.run.weights import Weights

# Small weights are made even where they are not needed, so that a model may branch on its data.
_SMALL_BYTES = 256 << 20
_MOST_BYTES_UNASKED = 2 << 30  # of a stock model's weights, on a machine without a GPU


@dataclass(frozen=True)
class Workload:
    model: Any
    """A module or a function."""
    weights: nn.Module
    """The module, or one that holds those which the function uses."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    autocast: torch.dtype | None
    stand_in: str | None
    """The device to estimate costs for, if they are not measured."""
    options: dict[str, Any]
    """For `optimize` and `analyze`."""
    job: dict[str, Any]
    """For `analyze` alone."""

    @property
    def inputs(self) -> str:
        named = [*((None, arg) for arg in self.args), *self.kwargs.items()]
        return " ".join(describe(name, x) for name, x in named if isinstance(x, Tensor))

    def casting(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    @contextlib.contextmanager
    def running(self, task: str) -> Iterator[None]:
        """Surrounds calls of the model: errors name its inputs, and its prints go to stderr."""
        given = f"the inputs {self.inputs}" if self.inputs else "no --input"
        name = getattr(self.model, "__name__", type(self.model).__name__)
        with blaming(f"Cannot {task} {name} with {given}"), _printing_aside():
            yield

    def plan(self, budget: BudgetLike) -> Plan:
        with self.running("plan"), self.casting():
            plan = analyze(
                self.model,
                budget,
                self.args,
                self.kwargs,
                device=self.stand_in,
                **self.options,
                **self.job,
            )
        return self.noted(plan)

    def noted(self, plan: Plan) -> Plan:
        return replace(plan, notes=(f"Inputs: {self.inputs or 'no tensors'}.", *plan.notes))


def load(request: Request, *, runs: bool = False, pretrained: bool = False) -> Workload:
    """Build the model and its inputs. One that `runs` needs a real device and real weights."""
    device, stand_in = _device(request.device)
    if runs and stand_in:
        raise InputError(
            f"This command runs the model, so --device is cpu or cuda, not {stand_in}."
        )
    Job(**request.job)  # a misspelt optimizer need not wait for the model
    specs: Sequence[Spec] = [parse_spec(text) for text in request.inputs or ()]
    dtype, autocast = _floating(request.dtype), _floating(request.autocast)
    source, name = split_target(request.target)
    torch.manual_seed(0)
    if source in HUBS:
        if request.device is None and torch.cuda.is_available():
            device = torch.device("cuda")
        most_bytes = (
            _SMALL_BYTES if stand_in else math.inf if runs or device else _MOST_BYTES_UNASKED
        )
        with blaming(f"Cannot build {request.target}"), _printing_aside():
            model, specs = _stock(lambda: HUBS[source](name, specs, dtype, pretrained), most_bytes)
        examples: Any = (), {}
    else:
        with _sparing_weights() if stand_in else contextlib.nullcontext(), _printing_aside():
            model, *examples = from_factory(source, name)
        examples = _cast(weights_of(model, examples), examples, dtype)
    if request.lora:
        with blaming("Cannot add LoRA adapters"), _printing_aside():
            model = with_lora(model, request.lora)
    weights = weights_of(model, examples)
    if runs and has_no_weights(weights):
        raise InputError(
            f"This command runs the model, but {request.target} is on the meta device."
        )
    place, (args, kwargs) = _placed(weights, examples, specs, device)
    return Workload(
        model, weights, args, kwargs, place, autocast, stand_in, request.planning, request.job
    )


def _printing_aside() -> AbstractContextManager[object]:
    """Send what a model prints to standard error, apart from the command's result."""
    return contextlib.redirect_stdout(sys.stderr)


@contextlib.contextmanager
def _sparing_weights() -> Iterator[None]:
    try:
        with weights_up_to(_SMALL_BYTES):
            yield
    except InputError as error:
        if "meta" not in str(error.__cause__):
            raise
        raise InputError(
            f"{error}. For a named --device, large weights are made on the meta device, so the "
            "factory must not move or read them."
        ) from error


def _stock(build: Callable[[], Stock], most_bytes: float) -> Stock:
    """Build a stock model, on the meta device if its weights would exceed `most_bytes`."""
    with weights_up_to(most_bytes if most_bytes == math.inf else 0):
        model, specs = build()
    if has_no_weights(model) and Weights.of(model).total_bytes <= most_bytes:
        model, specs = build()
    return model.train(), specs


def _cast(model: nn.Module, examples: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return examples
    model.to(dtype)
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, examples)


def _placed(
    model: nn.Module, examples: Any, specs: Sequence[Spec], device: torch.device | None
) -> tuple[torch.device, Any]:
    """The device that the step is traced on, and its inputs there. `specs` replace `examples`."""
    if has_no_weights(model):
        device = torch.device("cpu")
    elif device:
        model.to(device)
    weight = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
    place = device or weight.device
    if specs:
        with blaming("Cannot make the inputs"):
            examples = tensors(specs, weight.dtype)
    if specs or device:
        examples = tree_map_only(Tensor, lambda x: x if x.is_meta else x.to(place), examples)
    return place, examples


def _device(text: str | None) -> tuple[torch.device | None, str | None]:
    """The device to run on, or else the name of the one to estimate for."""
    if text is None:
        return None, None
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", text.strip().lower())):
        return None, roofline_named(text).name
    if match[0] != "cpu" and int(match[1] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {text} here. To plan for a GPU, name it: --device H100."
        )
    return torch.device(match[0]), None


def _floating(text: str | None) -> torch.dtype | None:
    dtype = parse_dtype(text)
    if dtype is not None and not dtype.is_floating_point:
        raise InputError(f"{text} is not a floating-point dtype.")
    return dtype
