"""Cuts the forward pass into blocks, and finds each block's *stage* of the backward pass."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate

from autoremat.solve.graph import Graph

MIN_BLOCK_OPS = 3
MAX_BLOCK_OPS = 40
MAX_BLOCKS = 1024
"""A longer step gets larger blocks, and not more of them."""


def cut_forward(graph: Graph) -> list[int]:
    """The first op of each block, then the number of forward ops.

    Cuts that the fewest bytes cross are made first, preferably at tensors that backward reads
    anyway. A cut inside a residual branch, or the like, is made only to split a long block. Where
    possible no tensor then passes over a whole block, since `options` could not drop it.
    """
    crossing = _crossing(graph)

    def size(tensors: Iterable[int]) -> int:
        return sum(graph.sizes[tensor] for tensor in tensors)

    def thickness(cut: int) -> tuple[int, int]:
        return size(crossing[cut]), size(t for t in crossing[cut] if not graph.backward_readers[t])

    def is_clear(before: int, cut: int, after: int, unread: bool) -> bool:
        """Whether few of the bytes that cross `cut` also cross a neighbouring cut.

        With `unread`, tensors that are already read before the cut count against it too.
        """
        neighbours = crossing[before] | crossing[after]
        stray = crossing[cut] & neighbours
        if unread:
            stray |= {t for t in crossing[cut] if graph.forward_readers[t][0] < cut}
        return 16 * size(stray) <= min(size(crossing[cut]), size(neighbours) or math.inf)

    min_ops = max(MIN_BLOCK_OPS, graph.turn // MAX_BLOCKS)

    def tidy(before: int, cut: int, after: int) -> bool:
        return min(cut - before, after - cut) >= min_ops and is_clear(before, cut, after, True)

    def splits(before: int, cut: int, after: int) -> bool:
        shorter = min(cut - before, after - cut)
        return after - before > MAX_BLOCK_OPS and shorter >= max(min_ops, MAX_BLOCK_OPS // 8)

    def splits_clearly(before: int, cut: int, after: int) -> bool:
        return splits(before, cut, after) and is_clear(before, cut, after, False)

    thinnest_first = sorted(range(1, graph.turn), key=thickness)
    cuts = [0, graph.turn]
    for allowed in (tidy, splits_clearly, splits):
        for cut in thinnest_first:
            at = bisect_left(cuts, cut)
            if allowed(cuts[at - 1], cut, cuts[at]):
                cuts.insert(at, cut)
    return cuts


def _crossing(graph: Graph) -> list[set[int]]:
    """For the cut before each forward op, the tensors that cross it, long skips aside."""
    crossing: list[set[int]] = [set() for _ in range(graph.turn + 1)]
    for tensor, maker in graph.maker.items():
        readers = graph.forward_readers[tensor]
        near = bisect_right(readers, maker + MAX_BLOCK_OPS)
        if near:
            for cut in range(maker + 1, readers[near - 1] + 1):
                crossing[cut].add(tensor)
    return crossing


def cut_backward(graph: Graph, owner: dict[int, int], block_count: int) -> list[range]:
    """The backward ops of each block, given the block that owns each forward tensor.

    Backward reads the blocks' tensors from the last block to the first, apart from exceptions such
    as a shared mask. The longest sequence of reads in that order says where each stage starts.
    """
    reads = [
        (index, block)
        for index in range(graph.turn, len(graph.ops))
        for block in sorted((owner[t] for t in graph.ops[index].inputs if t in owner), reverse=True)
    ]
    first_read = [len(graph.ops)] * block_count
    for at in _longest_rising([-block for _, block in reads]):
        index, block = reads[at]
        first_read[block] = min(first_read[block], index)
    first_read[-1] = graph.turn
    edges = list(accumulate(first_read, min, initial=len(graph.ops)))
    return [range(edges[block + 1], edges[block]) for block in range(block_count)]


def _longest_rising(values: list[int]) -> list[int]:
    """The positions of a longest subsequence that never falls, last first."""
    tails: list[int] = []
    previous = []
    for position, value in enumerate(values):
        length = bisect_right(tails, value, key=values.__getitem__)
        previous.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [position]
    run = tails[-1:]
    while run and previous[run[-1]] >= 0:
        run.append(previous[run[-1]])
    return run
