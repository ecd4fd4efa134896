"""Costed graphs as JSON files, plain or gzipped."""

from __future__ import annotations

import gzip
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from autoremat.solve.problem import Op, Problem
from autoremat.support.files import TooLarge, read_json_text, require_within_limit, write_atomically

_Bytes = Annotated[int, Field(ge=0, lt=2**50)]


class _OpRecord(BaseModel):
    """Other keys, such as `shapes`, do not bear on a plan and are ignored."""

    model_config = ConfigDict(strict=True)

    name: str = Field(alias="op")
    module: str = ""
    forward: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float = Field(ge=0, lt=1e9, allow_inf_nan=False)
    workspace_bytes: _Bytes = Field(0, alias="workspace")
    flops: int = Field(0, ge=0)
    recomputable: bool = True
    overwrites: tuple[int, ...] = ()
    movable: bool | None = None
    random: bool = Field(False, exclude=True)

    def op(self) -> Op:
        """Unless the file says otherwise, an op may move if it has no side effects."""
        fields = dict(self)
        pure = not fields.pop("random") and self.recomputable
        fields["movable"] = pure if self.movable is None else self.movable
        return Op(**fields)


class GraphRecord(BaseModel):
    model_config = ConfigDict(strict=True)

    tensor_bytes: tuple[_Bytes, ...]
    ops: tuple[_OpRecord, ...]
    results: tuple[int, ...]
    reserved_bytes: _Bytes = 0
    dropped: tuple[int, ...] = ()
    reruns_from: int = Field(0, ge=0)

    def problem(self) -> Problem:
        """Raises `ValueError` if the ops and tensors do not make a training step."""
        fields = dict(self)
        fields["ops"] = tuple(op.op() for op in self.ops)
        problem = Problem(**fields)
        _check(problem)
        return problem


def read_graph(path: str | os.PathLike[str]) -> Problem:
    """Raises `ValueError`, naming the cause, if the file does not hold a valid graph."""
    try:
        return GraphRecord.model_validate_json(read_json_text(path)).problem()
    except TooLarge:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "top level"
        raise ValueError(f"{path} is not a graph file: {where}: {first['msg']}") from error
    except ValueError as error:
        raise ValueError(f"{path} is not a graph file: {error}") from error


def write_graph(problem: Problem, path: str | os.PathLike[str]) -> None:
    """Write atomically, gzipped if the name ends in `.gz`."""
    record = GraphRecord.model_validate(asdict(problem), strict=False, by_name=True)
    data = record.model_dump_json(by_alias=True).encode()
    require_within_limit(path, len(data), " as it would be written")
    path = Path(path)
    write_atomically(path, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def _check(problem: Problem) -> None:
    made: set[int] = set()
    for index, op in enumerate(problem.ops):
        where = f"op {index} ({op.name})"
        if op.forward and index and not problem.ops[index - 1].forward:
            raise ValueError(f"{where} is a forward op after a backward op")
        if missing := set(op.inputs) - made:
            raise ValueError(f"{where} reads tensor {min(missing)}, which no earlier op makes")
        if unread := set(op.overwrites) - set(op.inputs):
            raise ValueError(f"{where} overwrites tensor {min(unread)}, which is not its input")
        for tensor in op.outputs:
            if not 0 <= tensor < len(problem.tensor_bytes):
                raise ValueError(f"{where} makes tensor {tensor}, which is not in tensor_bytes")
            if tensor in made:
                raise ValueError(f"{where} makes tensor {tensor}, which is already made")
            made.add(tensor)
    if problem.reruns_from > sum(op.forward for op in problem.ops):
        raise ValueError("reruns_from is more than the number of forward ops")
    for key, tensors in (("results", problem.results), ("dropped", problem.dropped)):
        if missing := set(tensors) - made:
            raise ValueError(f"{key} lists tensor {min(missing)}, which no op makes")
