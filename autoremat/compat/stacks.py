"""Recognizes the wrappers and trainers of other libraries: DDP, PEFT, TRL, Lightning and so on."""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any

import torch
from torch import nn

from autoremat.compat._torch import compiled_module


def unwrapped(model: Any) -> Any:
    """The module inside `torch.compile`, and inside DDP, which only prepares the reduction."""
    if is_compiled(model):
        return unwrapped(compiled_module(model))
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise TypeError(
            "nn.DataParallel runs copies of the model in other threads, which no plan can follow. "
            "Use DistributedDataParallel."
        )
    distributed = isinstance(model, nn.parallel.DistributedDataParallel)
    return unwrapped(model.module) if distributed else model


def is_compiled(model: Any) -> bool:
    return compiled_module(model) is not None


def wraps_a_module(module: nn.Module) -> bool:
    """Whether this only compiles or distributes the module inside it."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    return is_compiled(module) or isinstance(module, wrappers)


def is_adapter_wrapper(module: object) -> bool:
    """Whether this is one of the two modules that PEFT puts around a whole model."""
    return not _classes(module, "peft").isdisjoint(("PeftModel", "PeftMixedModel", "BaseTuner"))


def suits_trainers(model: object) -> bool:
    """Whether this is a model for the trainers of TRL or sentence-transformers."""
    return isinstance(model, nn.Module) and bool(
        _classes(model, "transformers", "peft", "sentence_transformers")
    )


def calling_trainer() -> object | None:
    """The trainer whose `training_step` is running in this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = (x.f_locals.get("self") for x in frames if x.f_code.co_name == "training_step")
    return next(filter(is_trainer, callers), None)


def runs_several_passes(trainer: object) -> bool:
    """Whether a trainer's loss may run a reference model too, or the model for each column."""
    return hasattr(trainer, "ref_model") or bool(_classes(trainer, "sentence_transformers"))


def is_trainer(thing: object) -> bool:
    """Whether this is like the trainers of transformers, TRL and sentence-transformers."""
    has_loss = callable(getattr(type(thing), "compute_loss", None))
    return has_loss and not isinstance(thing, nn.Module)


def trained_module(thing: object) -> nn.Module | None:
    """A module itself, or the one that a trainer or its `compute_loss` trains."""
    trainer = getattr(thing, "__self__", thing)
    model = unwrapped(getattr(trainer, "model", None)) if is_trainer(trainer) else thing
    return model if isinstance(model, nn.Module) else None


def step_methods(owner: object) -> tuple[str | None, ...]:
    """The names of the methods whose calls are steps, or `(None,)` for a function.

    Lightning calls `training_step`, which need not call `forward`.
    """
    if not isinstance(owner, nn.Module):
        return ("compute_loss",) if is_trainer(owner) else (None,)
    is_lightning = any(kind.__name__ == "LightningModule" for kind in type(owner).__mro__)
    return ("forward", "training_step") if is_lightning else ("forward",)


def holds_whole_steps(owner: object, method: str | None) -> bool:
    """Whether a method runs backward passes and optimizers itself, and so is no single step.

    That is `training_step` under Lightning's manual optimization. The steps are then the calls that
    it makes of the module and of its networks.
    """
    return method == "training_step" and not getattr(owner, "automatic_optimization", True)


def will_be_upcast(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether Accelerate, whose autocast surrounds this call, will copy such an output to fp32."""
    accelerate = sys.modules.get("accelerate.state")
    return (
        dtype in (torch.float16, torch.bfloat16)
        and torch.is_autocast_enabled(device.type)
        and accelerate is not None
        and accelerate.is_initialized()
    )


def _classes(thing: object, *packages: str) -> set[str]:
    """The names of its class and base classes that come from these packages."""
    kinds = type(thing).__mro__
    return {kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] in packages}
