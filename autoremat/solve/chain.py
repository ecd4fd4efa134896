"""A problem seen as a chain of blocks over a fixed background.

A forward tensor is *local* if it is read no further than the next block and, in backward, only in
those two blocks' stages. Options decide on local tensors. The rest (gradients, results, long skips,
shared masks) is the *background*, which is taken to be held for as long as any recomputation might
read it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from autoremat.solve.blocks import cut_backward, cut_forward
from autoremat.solve.graph import Graph
from autoremat.solve.problem import Op, Problem


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive forward ops, with their stage of the backward pass."""

    ops: range
    stage: range
    inputs: tuple[int, ...]
    """The local tensors that the block before hands over."""
    steps: tuple[range, ...]
    """The stage's ops in groups. An op that reads a local tensor is a group by itself."""
    forward_bytes: int
    """The most background held while `ops` first run."""
    stage_bytes: int
    """The background held as the stage starts."""


class Chain:
    """The blocks of a graph. A *piece* is a few consecutive ones, as a small problem of its own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._cuts = cut_forward(graph)
        self._owner = {
            tensor: self._block_of((graph.forward_readers[tensor] or [maker])[-1])
            for tensor, maker in graph.maker.items()
            if maker < graph.turn
        }
        self._stages = cut_backward(graph, self._owner, len(self._cuts) - 1)
        self._negligible_bytes = max(graph.sizes, default=0) // 1024
        self.local = frozenset(filter(self._is_local, self._owner))
        self._last = {t: self._held_until(t) for t in graph.maker if t not in self.local}
        self._held_bytes = self._background()
        self.blocks = list(self._make_blocks())

    @property
    def doubtful_bytes(self) -> int:
        """The background that is held longer only in case a recomputation reads it."""
        graph = self.graph
        return sum(
            graph.sizes[tensor]
            for tensor, last in self._last.items()
            if graph.forward_readers[tensor]
            and not graph.backward_readers[tensor]
            and graph.turn <= last < len(graph.ops)
        )

    @property
    def unseen_bytes(self) -> int:
        """The bytes of the background that could be recomputed. Only local search can drop them."""
        return sum(self.graph.sizes[tensor] for tensor in self.graph.rebuildable - self.local)

    def _block_of(self, index: int) -> int:
        return bisect_right(self._cuts, index) - 1

    def _is_local(self, tensor: int) -> bool:
        graph, owner = self.graph, self._owner[tensor]
        readers = graph.backward_readers[tensor]
        if tensor not in graph.rebuildable and (
            readers or tensor in graph.results or graph.sizes[tensor] <= self._negligible_bytes
        ):
            return False  # held anyway, so it need not stop its block from running again
        made_in = self._block_of(graph.maker[tensor])
        stages = range(self._stages[owner].start, self._stages[made_in].stop)
        return owner <= made_in + 1 and all(index in stages for index in readers)

    def _held_until(self, tensor: int) -> int:
        graph = self.graph
        if tensor in graph.results:
            return len(graph.ops)
        readers = graph.forward_readers[tensor]
        rereads = [
            self._stages[self._block_of(index)].stop - 1
            for index in readers
            if self.repeats(graph.ops[index])
        ]
        return max([graph.maker[tensor], *readers, *graph.backward_readers[tensor], *rereads])

    def _background(self) -> list[int]:
        """The bytes held just before each op, and after the last."""
        graph = self.graph
        change = [graph.problem.reserved_bytes] + [0] * (len(graph.ops) + 1)
        for tensor, last in self._last.items():
            change[graph.maker[tensor] + 1] += graph.sizes[tensor]
            change[last + 1] -= graph.sizes[tensor]
        return list(accumulate(change))

    def _make_blocks(self) -> Iterator[Block]:
        graph, held = self.graph, self._held_bytes
        inputs: tuple[int, ...] = ()
        for number, (start, stop) in enumerate(pairwise(self._cuts)):
            stage = self._stages[number]
            steps = tuple(self._runs(stage))
            forward_bytes = max(held[start : stop + 1])
            yield Block(range(start, stop), stage, inputs, steps, forward_bytes, held[stage.start])
            made = self._local(t for op in graph.ops[start:stop] for t in op.outputs)
            inputs = tuple(tensor for tensor in made if self._owner[tensor] > number)

    def _runs(self, stage: range) -> Iterator[range]:
        ops = self.graph.ops
        for _, group in groupby(stage, lambda i: -1 if self.local.isdisjoint(ops[i].inputs) else i):
            run = list(group)
            yield range(run[0], run[-1] + 1)

    def _local(self, tensors: Iterable[int]) -> list[int]:
        return [tensor for tensor in tensors if tensor in self.local]

    def repeats(self, op: Op) -> bool:
        """Whether `op` is among those that run when its block runs again."""
        return op.recomputable and not self.local.isdisjoint(op.outputs)

    def piece(self, first: int, stop: int) -> Problem:
        """Blocks `first` to `stop` alone. Blocks that are alike give equal problems.

        Its forward pass is an op that makes the inputs, the blocks' ops, and an op that takes
        their outputs. Its backward pass is an op that stands for the rest of the step, then the
        blocks' `steps`, in which one tensor stands for the background's growth since they began.
        """
        graph, blocks = self.graph, self.blocks[first:stop]
        sizes: list[int] = []
        names: dict[int, int] = {}

        def make(tensors: tuple[int, ...]) -> tuple[int, ...]:
            for tensor in tensors:
                names[tensor] = len(sizes)
                sizes.append(graph.sizes[tensor])
            return tuple(names[tensor] for tensor in tensors)

        def read(tensors: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(names[tensor] for tensor in self._local(tensors))

        ops = [Op("", "", True, (), make(blocks[0].inputs), 0.0, recomputable=False)]
        for op in graph.ops[blocks[0].ops.start : blocks[-1].ops.stop]:
            costs = op.seconds, op.workspace_bytes, 0, op.recomputable
            ops.append(
                Op("", "", True, read(op.inputs), make(op.outputs), *costs, read(op.overwrites))
            )
        outputs = self.blocks[stop].inputs if stop < len(self.blocks) else ()
        ops.append(Op("", "", True, read(outputs), (), 0.0, recomputable=False))

        ops.append(Op("", "", False, (), (len(sizes),), 0.0, recomputable=False))
        sizes.append(0)
        for run in self.steps(first, stop):
            background = len(sizes) - 1
            sizes.append(self._held_bytes[run.stop] - blocks[-1].stage_bytes)
            workspace = max(map(self._running_bytes, run)) - self._held_bytes[run.start] - sizes[-1]
            op = graph.ops[run.start]
            tensors = (background, *read(op.inputs)), (background + 1,)
            overwrites = () if self._reused_bytes(run.start) else read(op.overwrites)
            ops.append(Op("", "", False, *tensors, 0.0, workspace, 0, False, overwrites))
        return Problem(tuple(sizes), tuple(ops), ())

    def steps(self, first: int, stop: int) -> list[range]:
        return [run for block in reversed(self.blocks[first:stop]) for run in block.steps]

    def _running_bytes(self, index: int) -> int:
        """The background while a backward op runs."""
        op = self.graph.ops[index]
        made = sum(self.graph.sizes[tensor] for tensor in op.outputs)
        return self._held_bytes[index] + made + op.workspace_bytes - self._reused_bytes(index)

    def _reused_bytes(self, index: int) -> int:
        overwrites = self.graph.ops[index].overwrites
        return next((self.graph.sizes[t] for t in overwrites if self._last.get(t) == index), 0)
