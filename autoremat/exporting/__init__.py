"""Writes a planned model to a folder that trains without autoremat, in Python or in C++.

    examples -> trace -> cover -> manifest -> python | libtorch

`cover` plans both modes for every batch size up to the example's. `manifest` describes those plans
in the same way for both formats, which differ only in how they write a region's calls.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from autoremat import api
from autoremat.budget import Budget
from autoremat.capture.weightless import has_no_weights
from autoremat.errors import Untraceable
from autoremat.exporting import libtorch, python
from autoremat.exporting.cover import cover
from autoremat.exporting.examples import Examples
from autoremat.exporting.folder import new_folder, require_vacant
from autoremat.exporting.libtorch import CMAKE_FILE, INCLUDE_DIR
from autoremat.exporting.manifest import describe
from autoremat.planning.job import Job
from autoremat.planning.options import Options
from autoremat.run.estimate import described
from autoremat.support.progress import spinner

__all__ = ["CMAKE_FILE", "INCLUDE_DIR", "export"]

_WRITERS = {"python": python.write, "libtorch": libtorch.write}


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    example_inputs: Any,
    format: Literal["python", "libtorch"] = "python",
    budget: api.BudgetLike | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    exact: bool | None = None,
    batch_dim: int = 0,
) -> Path:
    """Write `model`, its weights and its plans to `folder`, and return the folder.

    The export trains and evaluates on inputs like the examples, in batches up to their size.

    Args:
        model: It is left as it was.
        folder: A new or empty folder.
        example_inputs: The positional arguments of a training call.
        format: `"python"` for a package with a `load()`, or `"libtorch"` for a CMake project.
        budget: As for `optimize`. By default, the budget that `optimize` gave the model.
        example_kwargs: The keyword arguments of a training call.
        exact: Leave out chunking, which changes rounding. By default, as given to `optimize`.
        batch_dim: The dimension of the inputs that counts samples.

    Raises:
        BudgetError: No plan fits.
        FileExistsError: `folder` already holds something.
        ValueError: The model cannot be exported. The message says why.
    """
    if format not in _WRITERS:
        raise ValueError(f'The format must be "python" or "libtorch", not {format!r}.')
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Only an nn.Module can be exported, not a {type(model).__name__}. "
            "Put a function in the forward of a module that owns its weights."
        )
    target = Path(folder).expanduser()
    require_vacant(target)
    options, name = _options(model, budget, exact), type(model).__name__
    given = example_inputs, example_kwargs
    if options.budget.is_total and (
        left := described(model, options.budget, given, None, Job())[1]
    ):
        options = replace(options, budget=Budget("bytes", left.aim_bytes))
    try:
        if has_no_weights(model, (example_inputs, example_kwargs)):
            raise Untraceable("its weights or its examples are on the meta device")
        examples = Examples.of(model, example_inputs, example_kwargs, batch_dim)
        with spinner(f"autoremat is exporting {name}"):
            contents = describe(model, cover(model, examples, options))
            with new_folder(target) as draft:
                _WRITERS[format](contents, draft)
    except Untraceable as refusal:
        raise ValueError(f"Cannot export {name}: {refusal}.") from refusal
    return target


def _options(model: nn.Module, budget: api.BudgetLike | None, exact: bool | None) -> Options:
    """The options that `optimize` gave the model, unless the caller gives others."""
    options = api.options_in_force(model)
    if budget is not None:
        limit, saved = api.budget_and_plan(budget)
        options = replace(options or Options(limit), budget=limit, saved=saved)
    elif options is None:
        raise ValueError(
            'export() needs a budget. Pass one, such as budget="8GiB", or call '
            "autoremat.optimize(model, budget) first."
        )
    return options if exact is None else replace(options, exact=exact)
