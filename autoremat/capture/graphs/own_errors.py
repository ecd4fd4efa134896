"""Logs a bug in autoremat's tracing or planning, and has the step recorded instead."""

from __future__ import annotations

import contextlib
import dis
import logging
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

import torch

from autoremat.errors import BudgetError, Untraceable

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[2]
_NO_BUGS = BudgetError, Untraceable, MemoryError, torch.OutOfMemoryError, Warning


@contextlib.contextmanager
def contained(runs_model: bool = False) -> Iterator[None]:
    """Log an unexpected error, and raise `Untraceable` in its place.

    Where the block `runs_model`, errors from operators and other packages are the model's.
    """
    try:
        yield
    except _NO_BUGS:
        raise
    except Exception as error:
        origin = _origin(error)
        ours = Path(origin.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE)
        if ours and isinstance(error, ValueError) and _is_raise_statement(origin):
            raise  # a message about the user's options
        if runs_model and (not ours or isinstance(error, RuntimeError)):
            raise
        log.exception("autoremat has a bug, and records this step instead. Please report it.")
        raise Untraceable(f"autoremat met a {type(error).__name__} of its own") from error


def _origin(error: Exception) -> TracebackType:
    origin = error.__traceback__
    assert origin is not None
    while origin.tb_next is not None:
        origin = origin.tb_next
    return origin


def _is_raise_statement(origin: TracebackType) -> bool:
    return dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
