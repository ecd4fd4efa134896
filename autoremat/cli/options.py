"""The options that several commands share, and the checks that need no model."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autoremat.budget import parse_budget
from autoremat.cli.failure import InputError

if TYPE_CHECKING:
    from autoremat.plan.plan import Plan

_MODEL, _JOB, _OUTPUT = "Model", "Training loop", "Output"


@dataclass(frozen=True)
class Request:
    """A training step as the command line describes it. Each field is an argument or an option."""

    target: Annotated[
        str,
        Argument(
            metavar="TARGET",
            help="file.py:factory, package.module:factory, hf:NAME, timm:NAME or torchvision:NAME. "
            "A factory returns a module or a function, alone or with a tuple of example inputs.",
        ),
    ]
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="SPEC",
            help="One input, such as 8x3x224x224, 8x512:int64 or input_ids=8x512. Repeatable.",
            rich_help_panel=_MODEL,
        ),
    ] = None
    device: Annotated[
        str | None,
        Option(
            help="cpu or cuda to measure there, or a name such as H100 or A100:40GiB to estimate "
            "for it, without the device or large weights.",
            rich_help_panel=_MODEL,
        ),
    ] = None
    dtype: Annotated[
        str | None, Option(help="Cast the weights, as with bfloat16.", rich_help_panel=_MODEL)
    ] = None
    autocast: Annotated[
        str | None,
        Option(help="Run the forward pass under autocast to this dtype.", rich_help_panel=_MODEL),
    ] = None
    compile: Annotated[
        bool, Option("--compile", help="Fuse operators with Inductor.", rich_help_panel=_MODEL)
    ] = False
    exact: Annotated[
        bool,
        Option("--exact", help="Leave out what changes rounding.", rich_help_panel=_MODEL),
    ] = False
    offload: Annotated[
        bool,
        Option("--offload", help="Let plans move tensors to the host.", rich_help_panel=_MODEL),
    ] = False
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE",
            help="Never recompute these, as in 'blocks.*.attn'. Repeatable.",
            rich_help_panel=_MODEL,
        ),
    ] = None
    recompute: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE", help="Always recompute these. Repeatable.", rich_help_panel=_MODEL
        ),
    ] = None
    optimizer: Annotated[
        str | None,
        Option(
            help="adamw (the default), adamw-fused, adamw-8bit, sgd, sgd-momentum, adafactor, "
            "adagrad or rmsprop.",
            rich_help_panel=_JOB,
        ),
    ] = None
    accumulation: Annotated[
        int | None,
        Option(min=1, help="Batches for each optimizer step.", rich_help_panel=_JOB),
    ] = None
    fsdp_ranks: Annotated[
        int | None,
        Option(
            "--fsdp",
            min=1,
            metavar="RANKS",
            help="Estimate for one of so many ranks, with each block sharded by FSDP2.",
            rich_help_panel=_JOB,
        ),
    ] = None
    lora: Annotated[
        int | None,
        Option(
            min=1,
            metavar="RANK",
            help="Train only LoRA adapters of this rank, on every linear layer but the head.",
            rich_help_panel=_JOB,
        ),
    ] = None

    @property
    def job(self) -> dict[str, Any]:
        """The keywords for `analyze` that describe the training loop."""
        names = "optimizer", "accumulation", "fsdp_ranks"
        return {name: value for name in names if (value := getattr(self, name))}

    @property
    def planning(self) -> dict[str, Any]:
        """The keywords for `optimize` that were given."""
        names = "compile", "exact", "offload", "keep", "recompute"
        return {name: value for name in names if (value := getattr(self, name))}


def budget_option(forms: str) -> Any:
    return Option("--budget", "-b", metavar="BUDGET", help=forms)


BudgetText = Annotated[
    str,
    budget_option(
        'A size (8GiB), a total for the device ("24GiB total"), a share of the unplanned peak '
        '(50%), "min", "auto" or a plan file.'
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead.", rich_help_panel=_OUTPUT)]
Depth = Annotated[
    int | None,
    Option(min=0, help="Levels of the module tree to show.", rich_help_panel=_OUTPUT),
]
PlanOut = Annotated[
    Path | None, Option("--output", "-o", help="Save the plan as JSON.", rich_help_panel=_OUTPUT)
]
HtmlOut = Annotated[
    Path | None, Option(help="Write a report as one offline page.", rich_help_panel=_OUTPUT)
]
GraphOut = Annotated[
    Path | None,
    Option(help="Write the costed graph for `solve`, gzipped if *.gz.", rich_help_panel=_OUTPUT),
]
BatchDim = Annotated[int, Option(help="The dimension of the inputs that counts samples.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


def with_whole_budget(args: list[str]) -> list[str]:
    """Rejoin a budget that was typed without quotes, as in `-b 24 GiB total`."""
    joined: list[str] = []
    in_budget = False
    for arg in args:
        if in_budget and re.fullmatch(r"total|in|[kmgt]i?b?", arg, re.IGNORECASE):
            joined[-1] += f" {arg}"
            continue
        in_budget = joined[-1:] in (["-b"], ["--budget"]) or arg.startswith("--budget=")
        joined.append(arg)
    return joined


def read_budget(text: str) -> str | Plan:
    """A budget that has been checked, or the plan in the file that `text` names."""
    try:
        parse_budget(text)
    except ValueError:
        if not (text.endswith(".json") or Path(text).is_file()):
            raise
        from autoremat.plan.plan import Plan

        return Plan.load(text)
    return text


def require_writable(*outputs: Path | None, source: str | Path) -> None:
    """Refuse, before any slow work, the paths that cannot be written or would destroy a file."""
    taken = {Path(source).resolve()}
    for path in filter(None, outputs):
        real = path.resolve()
        if real in taken:
            raise InputError(f"Cannot write {path}: this command already reads or writes it.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device, not a file.")
        if not real.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        if not os.access(real.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: its folder is read-only.")
        taken.add(real)


def split_target(target: str) -> tuple[str, str]:
    """Where the model comes from, and its name there. Paths and hub names may hold colons."""
    stock = target.startswith(("hf:", "timm:", "torchvision:"))
    source, _, name = target.partition(":") if stock else target.rpartition(":")
    if not source or not name:
        example = (
            f"{target.rstrip(':')}:build"
            if target.rstrip(":").endswith(".py")
            else "model.py:build"
        )
        raise InputError(
            f"Cannot read the target {target!r}. Use file.py:factory (as in {example}), "
            "package.module:factory, hf:NAME, timm:NAME or torchvision:NAME."
        )
    return source, name.removesuffix("()")
