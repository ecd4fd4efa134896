"""Scales a solver's problem to new input sizes, without tracing or measuring again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autoremat.solve.problem import Op, Problem


def rescale(problem: Problem, tensor_bytes: Sequence[int]) -> Problem:
    """Scale each op's time and workspace as the one of its tensors that grew most.

    Workspace never shrinks, because part of it may depend on the weights alone.
    """
    pairs = zip(tensor_bytes, problem.tensor_bytes, strict=True)
    growth = [new / old if old else 0.0 for new, old in pairs]
    ops = []
    for op in problem.ops:
        factor = max([growth[tensor] for tensor in op.inputs + op.outputs], default=1.0)
        if factor == 1:
            ops.append(op)
            continue
        workspace_bytes = int(op.workspace_bytes * max(factor, 1.0))
        ops.append(
            Op(
                op.name, op.module, op.forward, op.inputs, op.outputs, op.seconds * factor,
                workspace_bytes, int(op.flops * factor), op.recomputable, op.overwrites, op.source,
                op.movable,
            )
        )  # fmt: skip
    return replace(problem, tensor_bytes=tuple(tensor_bytes), ops=tuple(ops))


def rescaling_slack_bytes(rescaled: Problem) -> int:
    """Room to leave free, since a kernel may pick another algorithm at another size."""
    return max((op.workspace_bytes for op in rescaled.ops), default=0) // 4
