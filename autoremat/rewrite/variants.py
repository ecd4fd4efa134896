"""The equivalent forms of a step, among which planning chooses."""

from __future__ import annotations

from collections.abc import Iterator

from autoremat.capture.ir import Evaluate
from autoremat.capture.step import Loop, Step
from autoremat.rewrite.chunk import Grain, chunk, grains
from autoremat.rewrite.compact import compact, narrow_noise
from autoremat.rewrite.tidy import tidy, without_dead_calls

_MOST_GRAINS = 3


def variants(step: Step, evaluate: Evaluate, exact: bool) -> Iterator[Step]:
    """Eager's own kernels first, then forms with ever smaller working sets and more overhead."""
    step = tidy(step, evaluate)
    yield step
    narrowed = without_dead_calls(narrow_noise(step))
    chunked = iter(()) if exact else _chunked(narrowed, evaluate)
    latest = next(chunked, narrowed)
    if latest is not narrowed or narrowed.calls != step.calls:
        yield latest
    if compacted := compact(latest, evaluate):
        yield compacted
    for finer in chunked:
        yield compact(finer, evaluate) or finer


def _chunked(step: Step, evaluate: Evaluate) -> Iterator[Step]:
    coarse_to_fine = grains(step, evaluate)[:_MOST_GRAINS]
    coarse_to_fine += [Grain(last.wide, last.chunk // 4) for last in coarse_to_fine[-1:]]
    seen = []
    for grain in coarse_to_fine:
        if chunked := chunk(step, grain, evaluate):
            loops = [call.func for call in chunked.calls if isinstance(call.func, Loop)]
            shape = [
                (len(loop.body.calls), min(loop.chunks, evaluate(loop.rows))) for loop in loops
            ]
            if shape not in seen:
                seen.append(shape)
                yield chunked
