"""How a command fails: with one message and a status that scripts can tell apart."""

from __future__ import annotations

import contextlib
import json
import traceback
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import typer

from autoremat.cli.terminal import printable
from autoremat.errors import BudgetError

_DYNAMO_TRACEBACK = "from user code:"
_LIBRARIES = ("site-packages", "dist-packages", str(Path(__file__).parents[1]), "<")


class Status(IntEnum):
    MISMATCH = 1
    BAD_INPUT = 2  # as for a misspelt option
    DOES_NOT_FIT = 3


class InputError(ValueError):
    """A mistake in the arguments, whose message says all there is to say."""


@contextlib.contextmanager
def reporting_errors(as_json: bool, debug: bool) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):  # typer ends quietly when the reader has gone
        raise
    except Exception as error:
        if debug:
            traceback.print_exc()
        refused = isinstance(error, BudgetError)
        if as_json and isinstance(error, BudgetError):
            typer.echo(json.dumps({"error": str(error), "minimum_bytes": error.minimum_bytes}))
        typer.echo(printable(str(error) if refused else f"Error: {_message(error)}"), err=True)
        raise typer.Exit(Status.DOES_NOT_FIT if refused else Status.BAD_INPUT) from None


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Say what was going on when the user's code, or a library's, raises an error or exits."""
    try:
        yield
    except (InputError, BudgetError):
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".partition(_DYNAMO_TRACEBACK)[0].strip()
        raise InputError(f"{what}: {cause}{_users_line(error)}") from error


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError):
        return str(error)
    return f"{type(error).__name__}: {error} (--debug shows where)"


def _users_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    standard = str(Path(traceback.__file__).parent)
    own = [x for x in frames if not any(part in x.filename for part in (*_LIBRARIES, standard))]
    return f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
