"""Draws a network, as Python source, with the sizes and the budgets to try it at."""

import random
import sys
import types
from dataclasses import dataclass

import torch

from fuzz import layers

# Each of these means something to Dynamo, to torch.fx or to the code that autoremat generates.
NAMES = (
    *("x", "input", "inputs", "args", "kept", "rows", "start", "s0", "s77", "L", "out_0", "in_0"),
    *("sum", "getitem", "mm", "gradient", "tensor", "aten", "_", "self_", "chunk_0", "größe"),
)
# Small sets, so that sizes often coincide: with each other, with a width, or with a product.
BATCHES, LENGTHS, WIDTHS, WIDE = (1, 2, 3, 4, 8), (4, 8, 16, 17, 32), (8, 16, 32), (32, 64, 128)
USES = (*["train"] * 6, "train every output", "train twice", "train the head alone")
USES += "retain the outputs' gradients", "evaluate"
DEFERRED_CLASSES, DEFERRED_SIZES = 4096, ((1, 64), (2, 33), (4, 16))

_SOURCE = """\
import torch
import torch.nn.functional as F
from fuzz.parts import *
from torch import nn
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        {modules}

    def forward(self, {arguments}):
        {body}

    def afterwards(self, outputs, {arguments}):
        {afterwards}
"""


@dataclass(frozen=True)
class Layer:
    text: str
    back: int
    """How far back, among the activations of this width, its second operand lies."""
    twin: int
    """Layers with the same module and the same number share it."""


@dataclass(frozen=True)
class Case:
    seed: int
    body: tuple[Layer, ...]
    head: tuple[Layer, ...]
    """The layers between the logits and the loss."""
    loss: str
    result: str
    names: tuple[str, ...]
    width: int
    wide: int
    classes: int
    sizes: tuple[tuple[int, int], ...]
    """The batch and the length of each step."""
    scale: float
    input_needs_gradient: bool
    loss_is_outside: bool
    """Whether `forward` returns its logits, which are then large enough to be deferred."""
    looseness: float
    """Where a budget lies between the lowest peak and eager's."""
    use: str
    """What the caller does with the network. See `USES`."""

    def source(self):
        return _Writer(self).source()

    def network(self):
        module = sys.modules["fuzzed"] = types.ModuleType("fuzzed")  # where Dynamo looks up globals
        exec(self.source(), scope := vars(module))
        torch.manual_seed(self.seed)
        return scope["Network"]()

    def inputs(self, step):
        torch.manual_seed(self.seed + step)
        shape = self.sizes[step]
        x = torch.randn(*shape, self.width, requires_grad=self.input_needs_gradient)
        return x, torch.randint(8, shape), torch.rand(shape) < 0.7, 0.5 + 0.25 * step


WIDEN, NARROW = "widen", "narrow"


def draw(seed):
    rng = random.Random(seed)

    def some(fewest, most, kinds=layers.LAYERS):
        texts = [rng.choice(rng.choice(kinds)) for _ in range(rng.randint(fewest, most))]
        return [Layer(text, rng.randrange(4), rng.randrange(2)) for text in texts]

    def size():
        return rng.choice(BATCHES), rng.choice(LENGTHS)

    body = some(0, 2)
    if rng.random() < 0.6:
        body += [Layer(WIDEN, 0, 0), *some(1, 3), Layer(NARROW, 0, 0), *some(0, 1)]
    sizes = [(rng.choice(BATCHES[:4]), rng.choice(LENGTHS[2:])) if rng.random() < 0.8 else size()]
    sizes += [size(), size()] if rng.random() < 0.15 else []
    outside = seed % 10 == 9
    return Case(
        seed=seed,
        body=tuple(body),
        head=tuple(some(0, 2, (layers.ELEMENTWISE, *layers.LAYERS[:-1]))),
        loss=rng.choice(layers.LOSSES),
        result=rng.choice(layers.RESULTS),
        names=tuple(rng.sample(NAMES, 4)),
        width=rng.choice(WIDTHS),
        wide=rng.choice(WIDE),
        classes=DEFERRED_CLASSES if outside else rng.choice(WIDE),
        sizes=(rng.choice(DEFERRED_SIZES),) if outside else tuple(sizes),
        scale=rng.choice((1, 0.25, -3, 1024)),
        input_needs_gradient=rng.random() < 0.5,
        loss_is_outside=outside,
        looseness=rng.random(),
        use=rng.choice(USES[:-1] if outside else USES),
    )


class _Writer:
    def __init__(self, case):
        self.case, self.modules, self.lines = case, {}, []
        self.seen = {case.width: [case.names[0]]}
        self.fields = dict(zip(("ids", "mask", "number"), case.names[1:], strict=True))
        self.width = case.width

    def source(self):
        case = self.case
        self._project(case.width)
        for layer in case.body:
            if layer.text in (WIDEN, NARROW):
                self._project(case.wide if layer.text == WIDEN else case.width)
            else:
                self._add(layer)
        hidden, frozen = self.seen[self.width][-1], f"nn.Linear({self.width}, {case.classes})"
        self._project(case.classes, twin=1)
        self.seen[case.classes] = self.seen[case.classes][-1:]
        cut, returned = len(self.lines), f"{self.seen[case.classes][0]}, {hidden}"
        for layer in case.head:
            self._add(layer)
        logits = self.seen[case.classes][-1]
        if "{y}" in case.loss:
            text = f"{{m}}({{x}}.detach()) | {frozen}.requires_grad_(False)"
            self.lines.append(f"taught = {self._spelled(text, x=hidden)}")
        loss = self._spelled(case.loss, x=logits, y="taught")
        self.lines.append(
            f"return {self._spelled(case.result, x=logits, loss=loss, hidden=hidden)}"
        )
        modules = (f"{name} = {text}" for (text, _), name in self.modules.items())
        body, afterwards = self.lines, ["return outputs"]
        if case.loss_is_outside:
            body, afterwards = body[:cut], [f"{returned} = outputs", *body[cut:]]
            body.append(f"return {returned}")
        return _SOURCE.format(
            modules="\n        ".join(modules),
            arguments=", ".join(case.names),
            body="\n        ".join(body),
            afterwards="\n        ".join(afterwards),
        )

    def _project(self, width, twin=0):
        self._add(Layer(f"{{m}}({{x}}) | nn.Linear({{c}}, {width})", 0, twin), width)

    def _add(self, layer, width=None):
        earlier = self.seen[self.width]
        x, y = earlier[-1], earlier[-1 - layer.back % len(earlier)]
        name = f"h{len(self.lines)}"
        self.lines.append(f"{name} = {self._spelled(layer.text, layer.twin, x=x, y=y)}")
        self.width = width or self.width
        self.seen.setdefault(self.width, []).append(name)

    def _spelled(self, text, twin=0, **operands):
        expression, _, module = text.partition(" | ")
        if module:
            key = module.format(c=self.width), twin
            operands["m"] = self.modules.setdefault(key, f"self.m{len(self.modules)}")
        return expression.format(c=self.width, **self.fields, **operands)
