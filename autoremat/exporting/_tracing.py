"""The private Dynamo names with which an export steers its traces, and reads what they assumed.

`size_guard`, `assignments` and `was_read` work only while Dynamo is calling a backend.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert, variables

from autoremat.capture.graphs._dynamo import fake_mode
from autoremat.capture.graphs._dynamo_patches import admits_tracing


@contextlib.contextmanager
def exporting(any_data: bool) -> Iterator[None]:
    """A block whose traces leave out prints, warnings and log calls.

    With `any_data`, a Hugging Face model is told that it is being traced, and so takes the path
    that suits any mask.
    """
    messages = {print, warnings.warn, *filter(callable, vars(logging.Logger).values())}
    admitted = admits_tracing.set(any_data)
    try:
        with config.patch(ignore_logger_methods=messages):
            yield
    finally:
        admits_tracing.reset(admitted)


def model_error(error: BaseException) -> BaseException | None:
    """What an operator raised to fail a trace, if it is no error of Dynamo's own."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return error if type(error) in (IndexError, RuntimeError, TypeError, ValueError) else None


def mark_varying(tensor: torch.Tensor, dim: int) -> None:
    """Trace this size as a symbol, unless the model turns out to need a number."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def assuming_nothing() -> Any:
    """A context in which reading a symbolic size as a number does not fix it for the trace."""
    shapes: Any = fake_mode().shape_env
    return shapes.suppress_guards()


def size_guard(sizes: Sequence[torch.SymInt]) -> Callable[[int], bool]:
    """A test of whether the trace is valid when all `sizes` are one number. Call this last."""
    shapes: Any = fake_mode().shape_env
    guard = shapes.produce_guards_expression(sizes, guards=shapes.get_pruned_guards(sizes))
    code = compile(guard or "True", "<guard>", "eval")
    return lambda number: shapes.evaluate_guards_expression(code, [number] * len(sizes))


def assignments() -> Iterator[tuple[str, Any, Any]]:
    """Each attribute and item that the traced code assigns to, as (name, old value, new value).

    The new value is a constant, a tensor's node, or else an object of Dynamo's.
    """
    effects = symbolic_convert.InstructionTranslator.current_tx().output.side_effects
    for owner in effects.keepalive:
        variable: Any = effects.id_to_variable.get(id(owner))
        if variable is None or variable.source is None or not effects.is_modified(variable):
            continue
        stores: Any = effects.store_attr_mutations.get(variable, {})
        before = {name: getattr(owner, name, None) for name in stores}
        if isinstance(owner, dict) and isinstance(variable, variables.ConstDictVariable):
            items = variable.items.items()
            stores = {k.vt.as_python_constant(): v for k, v in items if v.source is None}
            before = owner
        for name, new in stores.items():
            known = new.as_python_constant() if new.is_python_constant() else new
            yield str(name), before.get(name), new.as_proxy().node if new.is_tensor() else known


def was_read(attribute: str) -> bool:
    """Whether the trace depends on an attribute of this name."""
    guards = symbolic_convert.InstructionTranslator.current_tx().output.guards
    return any(guard.name.endswith(f".{attribute}") for guard in guards)
