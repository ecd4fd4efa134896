"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from autoremat.budget import format_bytes, parse_budget
from autoremat.cli.failure import InputError, Status, reporting_errors
from autoremat.cli.options import (
    AsJson,
    BatchDim,
    BudgetText,
    Debug,
    Depth,
    GraphOut,
    HtmlOut,
    PlanOut,
    Request,
    budget_option,
    read_budget,
    require_writable,
    split_target,
    with_whole_budget,
)
from autoremat.cli.terminal import print_curve, print_json, print_plan, print_verdict
from autoremat.support.files import write_atomically

if TYPE_CHECKING:
    from autoremat.cli.workload import Workload
    from autoremat.plan.plan import Plan


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_whole_budget(args))


app = typer.Typer(
    cls=_Commands,
    help="Plan what a PyTorch training step recomputes, so that it fits a memory budget.",
    epilog="Exit status: 0 done, 1 verification failed, 2 bad input, 3 does not fit.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"autoremat {version('autoremat')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _command(function: Callable[..., None]) -> None:
    """Register a command, with `--debug`, and with an option for each field of its `request`."""
    own = dict(inspect.signature(function).parameters)
    shared = (
        inspect.signature(Request, eval_str=True).parameters if own.pop("request", None) else {}
    )
    debug = inspect.Parameter(
        "debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Debug
    )

    @functools.wraps(function, assigned=("__name__", "__doc__"))
    def run(debug: bool, **values: Any) -> None:
        if shared:
            values["request"] = Request(**{name: values.pop(name) for name in shared})
        with reporting_errors(values.get("as_json", False), debug):
            function(**values)

    parameters = [x.replace(kind=x.KEYWORD_ONLY) for x in (*shared.values(), *own.values(), debug)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {x.name: x.annotation for x in parameters}
    app.command()(run)


@_command
def plan(
    request: Request,
    budget: BudgetText,
    as_json: AsJson = False,
    output: PlanOut = None,
    html: HtmlOut = None,
    graph: GraphOut = None,
    depth: Depth = None,
) -> None:
    """Plan a model's training step, and show what is kept and what is recomputed."""
    checked = read_budget(budget)
    require_writable(output, html, graph, source=split_target(request.target)[0])
    _present(_load(request).plan(checked), as_json, output, html, graph, depth)


@_command
def show(
    file: Annotated[Path, Argument(metavar="PLAN", help="A file from `plan -o` or Plan.save.")],
    as_json: AsJson = False,
    html: HtmlOut = None,
    graph: GraphOut = None,
    depth: Depth = None,
) -> None:
    """Show a saved plan."""
    from autoremat.plan.plan import Plan

    require_writable(html, graph, source=file)
    _present(Plan.load(file), as_json, None, html, graph, depth)


@_command
def sweep(
    request: Request,
    points: Annotated[int, Option(min=2, max=100, help="How many budgets to plan for.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Show the added time at each budget. TARGET may also be a plan or graph file."""
    path = Path(request.target)
    if path.suffix in (".json", ".gz") and not request.target.startswith("hf:"):
        if request != Request(request.target):
            raise InputError(f"{path} is already costed, so the options for a model do not apply.")
        from autoremat.cli.graphs import curve_of_file

        name, curve = curve_of_file(path, points)
    else:
        workload = _load(_without_job(request))
        from autoremat.cli.sweep import curve_of_workload

        name, curve = curve_of_workload(workload, points)
    if as_json:
        print_json(curve._asdict() | {"points": [point._asdict() for point in curve.points]})
    else:
        print_curve(name, curve)


@_command
def verify(
    request: Request,
    budget: BudgetText,
    steps: Annotated[int, Option(min=1, help="Steps to time, each way.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Run real steps with and without the plan, and compare peak, time and gradients."""
    checked, workload = read_budget(budget), _load(_without_job(request), runs=True)
    from autoremat.cli.verify import compare, print_comparison

    found = compare(workload, checked, steps)
    if as_json:
        print_json({"ok": not found.faults} | asdict(found))
    else:
        print_comparison(found)
    if found.faults:
        raise typer.Exit(Status.MISMATCH)


class Format(StrEnum):
    PYTHON = "python"
    LIBTORCH = "libtorch"


@_command
def export(
    request: Request,
    budget: BudgetText,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where to write.")],
    format: Annotated[Format, Option(case_sensitive=False, help="What runs it.")] = Format.PYTHON,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Fetch a stock model's trained weights.")
    ] = False,
    batch_dim: BatchDim = 0,
) -> None:
    """Write the planned model as a folder that trains without autoremat, in Python or C++."""
    if request.compile or request.offload:
        raise InputError("An export calls PyTorch's own kernels, without --compile or --offload.")
    checked, workload = (
        read_budget(budget),
        _load(_without_job(request), runs=True, pretrained=pretrained),
    )
    from autoremat import export, optimize
    from autoremat.cli.hubs import HUBS, return_loss_alone

    model, args, kwargs = workload.model, workload.args, workload.kwargs
    source = split_target(request.target)[0]
    if source == "hf":  # an export has only plain tensors, so it would make the logits whole
        return_loss_alone(model)
    with workload.running("export"), workload.casting():
        model = optimize(model, checked, **workload.options)
        export(model, output, args, format.value, example_kwargs=kwargs, batch_dim=batch_dim)
    untrained = source in HUBS and not pretrained
    notes = ["Its weights are random. For the trained ones, add --pretrained."] * untrained
    print_verdict(f"Exported {type(model).__name__} for {format.value} to {output}.", notes=notes)


@_command
def solve(
    graph: Annotated[Path, Argument(metavar="GRAPH", help="A costed graph, plain or gzipped.")],
    budget: Annotated[str, budget_option('A size, a share or "min".')],
    time_limit: Annotated[float, Option(help="About how many seconds to search for.")] = 5.0,
    as_json: AsJson = False,
    depth: Depth = None,
) -> None:
    """Solve a costed graph, such as one from `plan --graph`."""
    from autoremat.cli.graphs import solve_graph

    solve_graph(graph, budget, time_limit, as_json, depth)


_Limit = Annotated[str, budget_option('A size (8GiB), a total ("24GiB total") or "auto".')]


@_command
def max_batch_size(
    request: Request,
    budget: _Limit,
    batch_dim: BatchDim = 0,
    as_json: AsJson = False,
    output: PlanOut = None,
) -> None:
    """Find the largest batch that fits a budget, by planning alone."""
    _find_largest(request, budget, batch_dim, as_json, output, "batch_size", "largest batch")


@_command
def max_sequence_length(
    request: Request,
    budget: _Limit,
    sequence_dim: Annotated[int, Option(help="The inputs' dimension that counts tokens.")] = 1,
    as_json: AsJson = False,
    output: PlanOut = None,
) -> None:
    """Find the longest sequence that fits a budget at the given batch size, by planning alone."""
    key, what = "sequence_length", "longest sequence"
    _find_largest(request, budget, sequence_dim, as_json, output, key, what)


def _find_largest(
    request: Request, budget: str, dim: int, as_json: bool, output: Path | None, key: str, what: str
) -> None:
    parse_budget(budget)
    require_writable(output, source=split_target(request.target)[0])
    workload = _load(request)
    from autoremat.batch_size import largest_batch
    from autoremat.plan.report.summary import figures

    config = getattr(workload.model, "config", None) if key == "sequence_length" else None
    most = getattr(config, "max_position_embeddings", None) or sys.maxsize
    with workload.running("plan"), workload.casting():
        size, found = largest_batch(
            workload.model,
            budget,
            workload.args,
            workload.kwargs,
            dim,
            workload.stand_in,
            workload.options | workload.job,
            most,
        )
    if output:
        found.save(output)
    if as_json:
        keys = (
            "budget_bytes",
            "peak_bytes",
            "baseline_peak_bytes",
            "extra_seconds",
            "baseline_seconds",
        )
        print_json({key: size} | {name: getattr(found, name) for name in keys})
    else:
        limit_bytes = (found.footprint and found.footprint.total_bytes) or found.budget_bytes
        print_verdict(
            f"The {what} that fits in {format_bytes(limit_bytes)} is {size}.",
            figures(found),
            [*found.notes, *["That is all that the model has positions for."] * (size == most)],
        )


def _without_job(request: Request) -> Request:
    if request.job:
        raise InputError(
            "This command looks at one forward and backward pass. --optimizer, --accumulation and "
            "--fsdp are for plan, max-batch-size and max-sequence-length."
        )
    return request


def _load(request: Request, **needs: bool) -> "Workload":
    split_target(request.target)  # a malformed one need not wait for torch
    from autoremat.cli.workload import load

    return load(request, **needs)


def _present(
    found: "Plan",
    as_json: bool,
    output: Path | None,
    html: Path | None,
    graph: Path | None,
    depth: int | None,
) -> None:
    """Write a plan's files and then print it, so that a closed pipe does not lose the files."""
    from autoremat.plan.planfile import plan_json
    from autoremat.solve.graphfile import write_graph

    if output:
        found.save(output)
    if graph:
        write_graph(found.problem, graph)
    if html:
        from autoremat.plan.report.page import page

        write_atomically(html, page(found, depth).encode())
    if as_json:
        typer.echo(plan_json(found), nl=False)
    else:
        print_plan(found, depth)
    for path in filter(None, (output, graph, html)):
        typer.echo(f"Wrote {path}", err=True)
