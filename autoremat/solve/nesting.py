"""Where to nest: dynamic programming over the chain, on a grid of memory.

This is the recurrence of Revolve for unequal blocks, with options as in Rockmate. With `m` bytes
free, a pass at block `s` that is to end at block `t` costs, at the best of its moves,

    time(s, t, m) = move.seconds + time(move.stop, t, m - move.kept_bytes)
                    + time(s, move.stop, m)        if the move is a segment
                    + the blocks' forward time     if the pass is a sweep

and a sweep ends in a cold option. Sizes are rounded up to the grid, so a plan that it finds fits.
Sweeps are at most `MAX_SEGMENT_BLOCKS` long, which keeps the work linear in the depth.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from autoremat.solve.moves import MAX_SEGMENT_BLOCKS, Move, Moves, Slot

SWEEP_CELLS = 320
FINE = 24
"""The forward pass adds up the rounding of every block, so its grid is this much finer."""

Times = NDArray[np.float32]


class Table:
    """The least added time for every budget up to a ceiling."""

    def __init__(self, moves: Moves, ceiling_bytes: int) -> None:
        self._moves = moves
        self.cell_bytes = max(1, -(-ceiling_bytes // (SWEEP_CELLS * FINE)))
        self._fine = min(FINE, -(-ceiling_bytes // SWEEP_CELLS)) or 1
        self._sweep_cell_bytes = self.cell_bytes * self._fine
        self._stage_bytes = np.array([block.stage_bytes for block in moves.chain.blocks])
        count = moves.block_count
        self._sweeps: dict[int, Times] = {}
        """By first block: a row for each length of sweep."""
        self._forward = {count: np.zeros(SWEEP_CELLS * self._fine, np.float32)}
        for first in reversed(range(count)):
            self._sweeps[first] = self._fill_sweeps(first)
            self._forward[first] = self._fill_forward(first)

    @property
    def seconds(self) -> Times:
        """For each multiple of `cell_bytes`; infinite where nothing fits."""
        return self._forward[0]

    def _fill_sweeps(self, first: int) -> Times:
        moves, cell = self._moves, self._sweep_cell_bytes
        rows = min(MAX_SEGMENT_BLOCKS, moves.block_count - first)
        table = np.full((rows, SWEEP_CELLS), np.inf, np.float32)
        cells = np.arange(SWEEP_CELLS) * cell
        room = cells - self._stage_bytes[first : first + rows, None]
        for move in moves.starting_at[first]:
            length = move.stop - first
            kept = _cells(move.kept_bytes, cell)
            low = max(kept, _cells(move.backward_peak_bytes, cell))
            if low >= SWEEP_CELLS or not all(moves.can_repeat[first : move.stop]):
                continue
            if move.option and move.option.cold:
                _improve(table[length - 1, low:], move.seconds)
            if length < rows:
                rest = self._sweeps[move.stop][: rows - length, low - kept : SWEEP_CELLS - kept]
                own = move.seconds if move.option else table[length - 1, low:]
                times = rest + (own + sum(moves.repeat_seconds[first : move.stop]))
                times[room[length:, low:] < move.forward_peak_bytes] = np.inf
                _improve(table[length:, low:], times)
        return table

    def _fill_forward(self, first: int) -> Times:
        size = SWEEP_CELLS * self._fine
        row = np.full(size, np.inf, np.float32)
        sweeps = self._sweeps[first].repeat(self._fine, axis=1)
        for move in self._moves.starting_at[first]:
            kept = _cells(move.kept_bytes, self.cell_bytes)
            low = max(kept, _cells(self._moves.need_bytes(move, None), self.cell_bytes))
            if low < size:
                own = move.seconds if move.option else sweeps[move.stop - first - 1, low:]
                _improve(row[low:], self._forward[move.stop][low - kept : size - kept] + own)
        return row

    def plan(self, budget_bytes: int) -> list[Slot]:
        """The best plan for the budget, or the leanest if none fits. The table must hold one."""
        lowest = int(np.isfinite(self.seconds).argmax())
        free = min(max(budget_bytes // self.cell_bytes, lowest), len(self.seconds) - 1)
        slots: list[Slot] = []
        passes: list[tuple[int, int | None, int]] = [(0, None, free)]
        while passes:
            first, stop, free = passes.pop()
            _, left, move = min(self._ways(first, stop, free), key=lambda way: way[0])
            if move.option is None:
                passes.append((first, move.stop, self._in_sweep(free, stop)))
            if move.stop < (stop or self._moves.block_count):
                passes.append((move.stop, stop, left))
            slots.append(Slot(move, stop))
        return slots

    def _in_sweep(self, free: int, stop: int | None) -> int:
        return free if stop else free // self._fine

    def _ways(self, first: int, stop: int | None, free: int) -> Iterator[tuple[float, int, Move]]:
        """Each move that fits in `free` cells, after the time it leads to and the cells left."""
        moves = self._moves
        cell = self._sweep_cell_bytes if stop else self.cell_bytes
        for move in moves.starting_at[first]:
            left = free - _cells(move.kept_bytes, cell)
            if (
                left < 0
                or (stop and move.stop > stop)
                or moves.need_bytes(move, stop) > free * cell
            ):
                continue
            if stop is None:
                rest = self._forward[move.stop][left]
            elif move.stop < stop:
                rest = self._sweeps[move.stop][stop - move.stop - 1, left]
                rest += sum(moves.repeat_seconds[first : move.stop])
            else:
                rest = 0.0 if move.option and move.option.cold else np.inf
            if move.option is None:
                rest += self._sweeps[first][move.stop - first - 1, self._in_sweep(free, stop)]
            yield move.seconds + float(rest), left, move


def _cells(size_bytes: int, cell_bytes: int) -> int:
    return -(-size_bytes // cell_bytes)


def _improve(times: Times, others: Times | float) -> None:
    np.minimum(times, others, out=times)
