"""The equivalent forms of a step, among which planning chooses."""

from __future__ import annotations

from collections.abc import Iterator

from autoremat.capture.ir import Evaluate
from autoremat.capture.joint import Joint
from autoremat.capture.step import Loop, Step
from autoremat.fuse import fuse
from autoremat.manual import Manual
from autoremat.options import Options
from autoremat.rewrite.chunk import Grain, chunk, grains
from autoremat.rewrite.compact import compact, narrow_noise
from autoremat.rewrite.tidy import tidy, without_dead_calls

_MOST_GRAINS = 3


def variants(joint: Joint, evaluate: Evaluate, options: Options) -> Iterator[Step]:
    """The plainest first, then forms with ever smaller working sets and more overhead."""
    if options.compile:
        plain = _narrowed(tidy(joint.rearranged, evaluate))
        forms = _forms(plain, joint.rearranged, evaluate, options.exact)
        return (fuse(step, evaluate, options.manual or Manual()) for step in forms)
    return _forms(tidy(joint.step, evaluate), joint.rearranged, evaluate, options.exact)


def _forms(plain: Step, rearranged: Step, evaluate: Evaluate, exact: bool) -> Iterator[Step]:
    yield plain
    narrowed = _narrowed(plain)
    if narrowed.calls != plain.calls:
        yield narrowed
    chunked = iter(()) if exact else _chunked(_narrowed(tidy(rearranged, evaluate)), evaluate)
    coarsest = next(chunked, narrowed)
    if coarsest is not narrowed:
        yield coarsest
    if compacted := compact(coarsest, evaluate):
        yield compacted
    for finer in chunked:
        yield compact(finer, evaluate) or finer


def _narrowed(step: Step) -> Step:
    return without_dead_calls(narrow_noise(step))


def _chunked(step: Step, evaluate: Evaluate) -> Iterator[Step]:
    coarse_to_fine = grains(step, evaluate)[:_MOST_GRAINS]
    coarse_to_fine += [Grain(last.wide, last.chunk // 2, True) for last in coarse_to_fine[-1:]]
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
