"""Costed graphs for the solver: five measured on an H100, and made-up ones of other shapes.

Run this file for a table of added time on each: without CP-SAT, with it, and the bound.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autoremat.solve import Op, Problem, Solution, Solver
from autoremat.solve.graphfile import read_graph
from autoremat.solve.simulate import unplanned_peak_bytes

MEASURED = ("gpt2", "llama", "bert", "vit", "resnet50")
SHARES = (0.75, 0.5, 0.35, 0.25)
REFERENCE_TIME = {
    "gpt2": (0.047, 0.174),
    "llama": (0.034, 0.099, 0.179),
    "bert": (0.041, 0.102, 0.150, 0.191),
    "vit": (0.050, 0.105, 0.153, 0.192),
    "resnet50": (0.022, 0.081, 0.182, 0.286),
}
"""Added time at each of `SHARES` under a simpler planner: min-cut options and CP-SAT."""
REFERENCE_FLOOR = {"gpt2": 0.430, "llama": 0.270, "bert": 0.101, "vit": 0.106, "resnet50": 0.227}

WITHOUT_CP_SAT = 1e-9
"""A time limit that leaves CP-SAT no work."""

MIB = 2**20
_POINTWISE = ("add.", "mul.", "pow.", "relu", "gelu", "silu", "tanh", "threshold_backward")


def measured(name: str) -> Problem:
    return read_graph(Path(__file__).parent / "graphs" / f"{name}.json.gz")


def with_overwrites(problem: Problem) -> Problem:
    """Let pointwise ops write into inputs of their output's size."""
    sizes = problem.tensor_bytes
    ops = tuple(
        replace(op, overwrites=tuple(t for t in op.inputs if sizes[t] == sizes[op.outputs[0]]))
        if op.name.startswith(_POINTWISE)
        else op
        for op in problem.ops
    )
    return replace(problem, ops=ops)


def llama(layers: int) -> Problem:
    """The measured 16-layer Llama, deepened by repeating a middle layer."""
    source, extra = measured("llama"), layers - 16
    attention = [i for i, op in enumerate(source.ops) if "scaled_dot_product" in op.name]
    forward, backward = range(*attention[7:9]), range(*attention[23:25])
    forward_stride, backward_stride = (
        sum(len(source.ops[i].outputs) for i in layer) for layer in (forward, backward)
    )
    shared = next(op.outputs[0] for op in source.ops if ".layers." in op.module)
    turn = next(op.outputs[0] for op in source.ops if not op.forward)
    runs = [
        (range(forward.start), 0),
        *((forward, shift) for shift in range(extra + 1)),
        (range(forward.stop, backward.start), extra),
        *((backward, shift) for shift in range(extra, -1, -1)),
        (range(backward.stop, len(source.ops)), 0),
    ]

    def moved(tensors: Sequence[int], shift: int) -> tuple[int, ...]:
        gradient_shift = extra * forward_stride + (extra - shift) * backward_stride
        return tuple(
            t + (gradient_shift if t >= turn else shift * forward_stride if t >= shared else 0)
            for t in tensors
        )

    placed = [(source.ops[index], shift) for run, shift in runs for index in run]
    ops = [
        replace(op, inputs=moved(op.inputs, by), outputs=moved(op.outputs, by)) for op, by in placed
    ]
    made, kept = [tensor for op, _ in placed for tensor in op.outputs], set(source.results)
    results = tuple(new for new, old in enumerate(made) if old in kept)
    return Problem(tuple(source.tensor_bytes[old] for old in made), tuple(ops), results)


class Net:
    """Builds a forward pass from layers that say what they save, then its backward pass."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.ops: list[Op] = []
        self.results: list[int] = []
        self._tape: list[tuple[Op, tuple[int, ...], int]] = []

    def _run(
        self, name: str, forward: bool, inputs: Sequence[int], sizes: Sequence[int], cost: float = 1
    ) -> tuple[int, ...]:
        outputs = tuple(range(len(self.sizes), len(self.sizes) + len(sizes)))
        self.sizes += sizes
        seconds = cost * sum(self.sizes[t] for t in (*inputs, *outputs)) / 2e12
        self.ops.append(
            Op(name, "", forward, tuple(inputs), outputs, seconds, recomputable=forward)
        )
        return outputs

    def layer(
        self,
        name: str,
        inputs: Sequence[int],
        size: int,
        *,
        cost: float = 1,
        saves: str = "",
        weight_bytes: int = 0,
    ) -> int:
        """`saves` is "inputs", "output" or nothing; `cost` scales the time to move the bytes."""
        (output,) = self._run(name, True, inputs, [size], cost)
        saved = {"inputs": tuple(inputs), "output": (output,), "": ()}[saves]
        self._tape.append((self.ops[-1], saved, weight_bytes))
        return output

    def constant(self, inputs: Sequence[int], size: int) -> int:
        """A tensor that gets no gradient."""
        return self._run("constant", True, inputs, [size])[0]

    def dense(self, x: int, size: int, cost: float = 4) -> int:
        return self.layer("dense", [x], size, cost=cost, saves="inputs", weight_bytes=MIB // 4)

    def unit(self, x: int, size: int) -> int:
        """Normalise, activate and mix."""
        x = self.layer("norm", [x], self.sizes[x], cost=1.5, saves="inputs")
        return self.dense(self.layer("relu", [x], self.sizes[x], saves="output"), size)

    def add(self, x: int, y: int) -> int:
        return self.layer("add.", [x, y], self.sizes[x])

    def cat(self, *tensors: int) -> int:
        return self.layer("cat", tensors, sum(self.sizes[t] for t in tensors))

    def problem(self, output: int) -> Problem:
        loss = self.layer("loss", [output], 4, saves="inputs")
        self.results.append(loss)
        trained = {op.outputs[0] for op, _, _ in self._tape}
        gradients = {loss: loss}
        for op, saved, weight_bytes in reversed(self._tape):
            inputs = [tensor for tensor in op.inputs if tensor in trained]
            sizes = [*(self.sizes[tensor] for tensor in inputs), weight_bytes]
            *made, weight = self._run("backward", False, [gradients[op.outputs[0]], *saved], sizes)
            self.ops[-1] = replace(self.ops[-1], seconds=2 * op.seconds)
            self.results.append(weight)
            for tensor, gradient in zip(inputs, made, strict=True):
                if tensor in gradients:
                    pair = [gradients[tensor], gradient]
                    (gradient,) = self._run("add.", False, pair, [self.sizes[tensor]])
                gradients[tensor] = gradient
        return Problem(tuple(self.sizes), tuple(self.ops), tuple(self.results))


def mlp(layers: int) -> Problem:
    net = Net()
    x = net.layer("input", [], 8 * MIB)
    for _ in range(layers):
        x = net.layer("gelu", [net.dense(x, 8 * MIB)], 8 * MIB, saves="inputs")
    return net.problem(x)


def unet(levels: int = 4, units: int = 4) -> Problem:
    """Every unit of the encoder has a skip to the decoder."""
    net = Net()
    x, skips = net.layer("input", [], 64 * MIB), []
    for level in range(levels):
        x = net.dense(x, 64 * MIB >> level)
        for _ in range(units):
            x = net.add(x, net.unit(net.unit(x, net.sizes[x]), net.sizes[x]))
            skips.append(x)
    for skip in reversed(skips):
        size = net.sizes[skip]
        x = net.cat(x, skip)
        x = net.add(net.unit(net.unit(x, size), size), net.dense(x, size))
    return net.problem(x)


def densenet(blocks: Sequence[int] = (6, 12, 24, 16)) -> Problem:
    net = Net()
    x = net.layer("input", [], 64 * MIB)
    for level, layers in enumerate(blocks):
        features, growth = [x], 32 * MIB >> 2 * level
        for _ in range(layers):
            features.append(net.unit(net.unit(net.cat(*features), 4 * growth), growth))
        x = net.cat(*features)
        x = net.unit(x, net.sizes[x] // 8)
    return net.problem(x)


def encoder_decoder(layers: int = 6) -> Problem:
    """Each attention expands one shared mask, and each decoder layer reads the encoder's output."""
    net, size = Net(), 16 * MIB
    mask = net.constant([], size // 4)

    def attend(x: int, memory: int | None = None) -> int:
        y = net.layer("norm", [x], size, saves="inputs")
        inputs = [net.dense(y, size), net.dense(memory or y, 2 * size), net.constant([mask], size)]
        return net.add(
            x, net.dense(net.layer("attention", inputs, size, cost=6, saves="inputs"), size)
        )

    def feed_forward(x: int) -> int:
        y = net.dense(net.layer("norm", [x], size, saves="inputs"), 4 * size)
        return net.add(x, net.dense(net.layer("gelu", [y], 4 * size, saves="inputs"), size))

    memory = net.layer("input", [], size)
    for _ in range(layers):
        memory = feed_forward(attend(memory))
    x = net.layer("input", [], size)
    for _ in range(layers):
        x = feed_forward(attend(attend(x), memory))
    return net.problem(x)


def added_time(problem: Problem, solution: Solution) -> float:
    """As a share of the unplanned step's time."""
    return solution.extra_seconds / sum(op.seconds for op in problem.ops)


def _row(name: str, problem: Problem) -> Iterator[str]:
    """Each budget gets a new solver, so that its time includes making the options."""
    peak_bytes, seconds = unplanned_peak_bytes(problem), []
    step_seconds = sum(op.seconds for op in problem.ops)

    def solve(share: float | None) -> tuple[Solution, Solution]:
        budget_bytes, start = int(share * peak_bytes) if share else None, time.process_time()
        solver = Solver(problem)
        solution = solver.solve(budget_bytes)
        seconds.append(time.process_time() - start)
        return solver.solve(budget_bytes, WITHOUT_CP_SAT), solution

    yield from (name, f"{len(problem.ops):,}")
    for without, solution in map(solve, SHARES):
        cell = f"{added_time(problem, without):.2%}, {added_time(problem, solution):.2%}"
        bound = solution.bound_seconds / step_seconds
        yield "" if solution.status == "over budget" else f"{cell} ({bound:.2%})"
    for floor in solve(None):
        yield f"{floor.peak_bytes / peak_bytes:.1%} +{added_time(problem, floor):.0%}"
    yield f"{max(seconds):.1f} s"


def main() -> None:
    problems = {name: measured(name) for name in MEASURED}
    problems["llama, 320 layers"] = llama(320)
    problems |= {build.__name__: build() for build in (unet, densenet, encoder_decoder)}
    budgets = [f"{share:.0%}" for share in SHARES]
    header = ["Graph", "Ops", *budgets, "Floor without", "Floor with", "Slowest solve"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name, problem in problems.items():
        print("|", " | ".join(_row(name, problem)), "|", flush=True)


if __name__ == "__main__":
    main()
