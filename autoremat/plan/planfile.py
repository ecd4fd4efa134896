"""Plans as versioned JSON files. The keys are `Plan`'s own; `problem` is a costed graph."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from autoremat.plan.footprint import Footprint
from autoremat.plan.plan import Plan
from autoremat.solve.graphfile import GraphRecord
from autoremat.solve.simulate import simulate
from autoremat.support.files import TooLarge, read_json_text, require_within_limit, write_atomically

FORMAT = "autoremat-plan"
VERSION = 2

_Bytes = Annotated[int, Field(ge=0, lt=2**63)]
_Seconds = Annotated[float, Field(ge=0, lt=1e15, allow_inf_nan=False)]


class _Header(BaseModel):
    """What every version begins with, so that a newer file is told apart from a damaged one."""

    model_config = ConfigDict(strict=True)

    format: Literal["autoremat-plan"]
    version: int = Field(ge=1)


class _PlanRecord(_Header):
    model: str
    budget_bytes: _Bytes = Field(gt=0)
    peak_bytes: _Bytes
    baseline_peak_bytes: _Bytes
    weight_bytes: _Bytes
    trainable_bytes: _Bytes
    extra_seconds: _Seconds
    baseline_seconds: _Seconds
    bound_seconds: _Seconds
    solve_seconds: _Seconds
    status: Literal["optimal", "feasible"]
    fingerprint: str
    device: str
    measured: bool
    capture: Literal["traced", "recorded"]
    notes: tuple[str, ...] = ()
    footprint: Footprint | None = None
    baseline_timeline: tuple[tuple[_Seconds, _Bytes], ...] = ()
    schedule: tuple[int, ...]
    problem: GraphRecord
    code: str = ""


def plan_json(plan: Plan) -> str:
    """One line for each key: the figures can be read at the top, and the graph stays compact."""
    fields = asdict(plan) | {"format": FORMAT, "version": VERSION}
    record = _PlanRecord.model_validate(fields, strict=False, by_name=True)
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}"
        for key, value in record.model_dump(by_alias=True).items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    data = plan_json(plan).encode()
    require_within_limit(path, len(data), " as it would be written")
    write_atomically(path, data)


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Raises `ValueError`, naming the cause, if the file does not hold a valid plan."""
    try:
        return _parse(read_json_text(path))
    except TooLarge:
        raise
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read the plan {path}: it is not JSON text.") from error
    except ValidationError as error:
        raise ValueError(f"Cannot read the plan {path}: {_cause(error)}.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read the plan {path}: {error}.") from error


def holds_plan(path: str | os.PathLike[str]) -> bool:
    """Whether the file says that it is a plan, of whatever version."""
    try:
        _Header.model_validate_json(read_json_text(path))
    except ValueError:
        return False
    return True


def _parse(text: str) -> Plan:
    version = _Header.model_validate_json(text).version
    if version > VERSION:
        raise ValueError(
            f"it has version {version}, and this autoremat reads up to {VERSION}. "
            "Upgrade autoremat, or plan again"
        )
    fields = dict(_PlanRecord.model_validate_json(text))
    del fields["format"], fields["version"]
    plan = Plan(**fields | {"problem": fields["problem"].problem()})
    try:
        simulate(plan.problem, plan.schedule)
    except ValueError as error:
        raise ValueError(f"its schedule is not one of its problem: {error}") from error
    return plan


def _cause(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"it is not JSON, or it was cut short ({first['ctx']['error']})"
    if first["loc"] in ((), ("format",)):
        return f'it is JSON but not a plan, which has "format": "{FORMAT}"'
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
