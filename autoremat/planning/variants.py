"""The equivalent forms of a step, among which planning chooses."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

from autoremat.capture.graphs.joint import Joint
from autoremat.errors import Untraceable
from autoremat.ir.calls import Evaluate
from autoremat.ir.step import Loop, Step
from autoremat.ir.wellformed import Checker
from autoremat.passes.chunk import chunk
from autoremat.passes.compact import compact, narrow_noise
from autoremat.passes.fuse import fuse
from autoremat.passes.grains import grains
from autoremat.passes.postpone import postpone
from autoremat.passes.residual import chunk_blocks
from autoremat.passes.slabs import in_slabs, slabbings
from autoremat.passes.tidy import tidy
from autoremat.planning.options import Options
from autoremat.solve.manual import Manual

log = logging.getLogger(__name__)


def variants(joint: Joint, evaluate: Evaluate, options: Options) -> Iterator[Step | None]:
    """The plainest first, then forms with ever smaller working sets and more overhead.

    If cheap chunks apply, a None follows them. The forms after it run whole blocks a second time.
    """
    passes = _Passes(evaluate)
    start = joint.rearranged if options.compile else joint.step
    plain = passes.run(tidy, start, evaluate)
    if plain is None:
        raise Untraceable("autoremat failed to rewrite its graph")
    narrowed = passes.narrowed(plain)

    def chunked() -> Iterator[Step | None]:
        if start is joint.rearranged:
            yield from passes.chunked(narrowed)
        elif rearranged := passes.run(tidy, joint.rearranged, evaluate):
            yield from passes.chunked(passes.narrowed(rearranged))

    chunks = iter(()) if options.exact else chunked()
    for step in passes.forms(narrowed if options.compile else plain, narrowed, chunks):
        manual = options.manual or Manual()
        yield (step and options.compile and passes.run(fuse, step, evaluate, manual)) or step


class _Passes:
    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate, self._checker = evaluate, Checker()

    def run(self, rewrite: Callable[..., Step | None], step: Step, *args: Any) -> Step | None:
        """What a pass makes of the step. None if it does not apply, or if it goes wrong."""
        try:
            if (result := rewrite(step, *args)) is not None:
                self._checker.check(result)
        except Untraceable:
            raise
        except Exception:
            message = "autoremat plans without its pass `%s`, which failed. Please report this."
            log.exception(message, rewrite.__name__)
            return None
        return result

    def forms(
        self, plain: Step, narrowed: Step, chunked: Iterator[Step | None]
    ) -> Iterator[Step | None]:
        yield plain
        if narrowed is not plain:
            yield narrowed
        coarsest = next(chunked, None) or narrowed
        if coarsest is not narrowed:
            yield coarsest
        if compacted := self.run(compact, coarsest, self._evaluate):
            yield compacted
        for finer in chunked:
            yield finer and (self.run(compact, finer, self._evaluate) or finer)

    def narrowed(self, step: Step) -> Step:
        return self.run(narrow_noise, step) or step

    def chunked(self, step: Step) -> Iterator[Step | None]:
        evaluate, seen = self._evaluate, []
        for grain in grains(step, evaluate):
            if chunked := self.run(chunk, step, grain, evaluate):
                loops = [call.func for call in chunked.calls if isinstance(call.func, Loop)]
                shape = [(len(x.body.calls), -(-evaluate(x.rows) // x.chunks)) for x in loops]
                if shape not in seen:
                    seen.append(shape)
                    yield chunked
        if seen:
            yield None
        if blocks := self.run(chunk_blocks, step, evaluate):
            yield blocks
        for slabbing in slabbings(step, evaluate):
            late = slabbing.thorough and self.run(postpone, step, evaluate)
            if cut := self.run(in_slabs, late or step, slabbing, evaluate):
                finest = grains(cut, evaluate)[-1:]
                rest = (self.run(chunk, cut, grain, evaluate) for grain in finest)
                yield (blocks and self.run(chunk_blocks, cut, evaluate)) or next(rest, None) or cut
