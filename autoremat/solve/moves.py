"""The choices of the dynamic program in `nesting`, and the schedule that they add up to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autoremat.solve.chain import Chain
from autoremat.solve.graph import insert
from autoremat.solve.options import Option, make_options
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate, unplanned

SHORT_PIECE_OPS = 56
SMALL_PIECE_OPS = 14
MAX_PIECE_BLOCKS = 6
MAX_PIECE_OPS = 100
MAX_SEGMENT_BLOCKS = 32


@dataclass(frozen=True, slots=True)
class Move:
    """One way to run blocks `first` to `stop`: by an option, or else as a *segment*.

    A segment keeps only its inputs, as `torch.utils.checkpoint` does. When backward comes to it, a
    new forward pass (a *sweep*) goes over it, with moves of its own.
    """

    first: int
    stop: int
    option: Option | None
    seconds: float
    kept_bytes: int
    forward_peak_bytes: int
    """Without the background, which depends on when the pass runs."""
    backward_peak_bytes: int


@dataclass(frozen=True, slots=True)
class Slot:
    """A move of a plan, with the pass that makes it."""

    move: Move
    sweep_stop: int | None
    """Where the sweep that makes the move ends, or `None` in the forward pass itself."""


class Moves:
    """Every move on a chain. Options are made once for each distinct piece."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.block_count = len(chain.blocks)
        graph = chain.graph
        self._repeated = [
            [index for index in block.ops if chain.repeats(graph.ops[index])]
            for block in chain.blocks
        ]
        self.repeat_seconds = [graph.seconds(ops) for ops in self._repeated]
        kinds: dict[Problem, int] = {}
        self._kinds = tuple(
            kinds.setdefault(chain.piece(block, block + 1), len(kinds))
            for block in range(self.block_count)
        )
        self._bare_peaks = [_bare_peak_bytes(piece) for piece in kinds]
        self._options: dict[tuple[int, ...], list[Option]] = {}
        self.can_repeat = [
            all(
                op.recomputable or chain.local.isdisjoint(op.outputs)
                for op in graph.ops[block.ops.start : block.ops.stop]
            )
            for block in chain.blocks
        ]
        self.starting_at = [
            [*self._option_moves(first, stops), *self._segments(first)]
            for first, stops in enumerate(self._pieces())
        ]

    def _pieces(self) -> list[list[int]]:
        """For each block, where the pieces that start at it stop.

        Longer pieces can keep a cheap tensor in place of a block's inputs. That gains little, so
        it is worth making their options only if they are short or recur.
        """
        spans = [
            (first, stop)
            for first in range(self.block_count)
            for stop in range(first + 1, min(first + MAX_PIECE_BLOCKS, self.block_count) + 1)
            if stop == first + 1 or self._op_count(first, stop) <= MAX_PIECE_OPS
        ]
        repeats = Counter(self._kinds[first:stop] for first, stop in spans)
        stops: list[list[int]] = [[] for _ in self._kinds]
        for first, stop in spans:
            short = self._op_count(first, stop) <= SHORT_PIECE_OPS
            if short or stop - first <= max(2, repeats[self._kinds[first:stop]]):
                stops[first].append(stop)
        return stops

    def _op_count(self, first: int, stop: int) -> int:
        return self.chain.blocks[stop - 1].ops.stop - self.chain.blocks[first].ops.start

    def _option_moves(self, first: int, stops: list[int]) -> Iterator[Move]:
        for stop in stops:
            kind = self._kinds[first:stop]
            if kind not in self._options:
                thorough = len(kind) == 1 or self._op_count(first, stop) <= SMALL_PIECE_OPS
                self._options[kind] = make_options(self.chain.piece(first, stop), thorough)
            background = self.chain.blocks[stop - 1].stage_bytes
            for option in self._options[kind]:
                peaks = option.forward_peak_bytes, option.backward_peak_bytes + background
                yield Move(first, stop, option, option.seconds, option.kept_bytes, *peaks)

    def _segments(self, first: int) -> Iterator[Move]:
        sizes = self.chain.graph.sizes
        kept = sum(sizes[tensor] for tensor in self.chain.blocks[first].inputs)
        peak = 0
        for last in range(first, min(first + MAX_SEGMENT_BLOCKS, self.block_count - 1)):
            if not self.can_repeat[last]:
                return
            peak = max(peak, self._bare_peaks[self._kinds[last]][last > first])
            yield Move(first, last + 1, None, 0.0, kept, kept + peak, 0)

    def need_bytes(self, move: Move, sweep_stop: int | None) -> int:
        """The memory that `move` needs besides what earlier moves keep."""
        blocks = self.chain.blocks
        if sweep_stop is None:
            background = max(block.forward_bytes for block in blocks[move.first : move.stop])
        elif sweep_stop == move.stop:
            return move.backward_peak_bytes
        else:
            background = blocks[sweep_stop - 1].stage_bytes
        return max(move.backward_peak_bytes, move.forward_peak_bytes + background)

    def schedule(self, slots: Sequence[Slot]) -> Schedule:
        """The schedule of a plan, whose `slots` are in the order in which they are run."""
        chain = self.chain
        insertions: dict[int, list[int]] = defaultdict(list)
        for slot in slots:
            if slot.sweep_stop is not None and slot.sweep_stop > slot.move.stop:
                step = chain.blocks[slot.sweep_stop - 1].stage.start
                for ops in self._repeated[slot.move.first : slot.move.stop]:
                    insertions[step] += ops
        for slot in slots:
            for step, index in self._recomputations(slot.move):
                insertions[step].append(index)
        return chain.graph.settled(insert(unplanned(chain.graph.problem), insertions))

    def _recomputations(self, move: Move) -> Iterator[tuple[int, int]]:
        """Pairs of a backward op, and a forward op that the option runs again just before it."""
        if move.option is None:
            return
        blocks = self.chain.blocks
        start = blocks[move.first].ops.start
        turn = blocks[move.stop - 1].ops.stop - start + 2
        steps, done = self.chain.steps(move.first, move.stop), 0
        for index in move.option.schedule[turn + 1 :]:
            if index < turn:
                yield steps[done].start, start + index - 1
            else:
                done += 1


def _bare_peak_bytes(piece: Problem) -> tuple[int, int]:
    """The peak of a forward pass that keeps nothing: without its inputs, and with them."""
    ops = tuple(op for op in piece.ops if op.forward)
    forward = replace(piece, ops=ops)
    inputs = ops[0].outputs
    holding = simulate(replace(forward, results=inputs), unplanned(forward)).peak_bytes
    input_bytes = sum(piece.tensor_bytes[tensor] for tensor in inputs)
    return holding - input_bytes, simulate(forward, unplanned(forward)).peak_bytes
