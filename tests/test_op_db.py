"""Holds the tables of operator rules to the samples in PyTorch's own `op_db`.

Each sample runs forward and backward, and the ATen calls that it makes are the test cases.
"""

import contextlib
import itertools
import math
import os
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat.capture.graphs.interpret import FakeRecorder
from autoremat.capture.recorder import Recorder
from autoremat.compat._allocator import allocations
from autoremat.cost.costs import Costs
from autoremat.cost.lower import Lowering
from autoremat.errors import Untraceable
from autoremat.ir import inplace, operators
from autoremat.ir.calls import Layout, Ref, leaves, map_operands
from autoremat.ir.dimensions import SIZE_ARGUMENT, follows_strides, rule, scattering
from autoremat.ir.step import Step
from autoremat.passes.linearity import linear_arguments

aten = torch.ops.aten

LEFT_OUT = "fft.", "jiterator", "resize"  # complex, for CUDA alone, and never traced
EVERYTHING = os.environ.get("OP_DB") == "all"
SAMPLES_OF_AN_ENTRY, CASES_OF_AN_OPERATOR = (None, None) if EVERYTHING else (16, 40)
MEASURED_CASES = 40 if EVERYTHING else 2


@dataclass
class Case:
    func: object
    args: tuple
    kwargs: dict

    def __repr__(self):
        def shown(x):
            return (x.dtype, tuple(x.shape), x.stride()) if isinstance(x, Tensor) else x

        return f"{self.func}{map_operands(shown, (self.args, self.kwargs))}"

    @property
    def tensors(self):
        return [
            x for x in leaves((self.args, tuple(self.kwargs.values()))) if isinstance(x, Tensor)
        ]

    def on(self, tensors):
        rest = iter(tensors)
        operands = self.args, self.kwargs
        changed = map_operands(lambda x: next(rest) if isinstance(x, Tensor) else x, operands)
        return Case(self.func, *changed)

    def copy(self):
        return self.on(map(copied, self.tensors))

    def run(self):
        """The tensors that it returns. Its own operands stay as they are."""
        case = self.copy()
        return [x for x in leaves(case.func(*case.args, **case.kwargs)) if isinstance(x, Tensor)]

    def recorded(self, recorder, tensors):
        case = self.on(tensors)
        for tensor in case.tensors:
            recorder.admit(tensor, external=False)
        with recorder:
            case.func(*case.args, **case.kwargs)
        return recorder.calls[-1]

    @cached_property
    def call(self):
        return self.recorded(Recorder(), self.copy().tensors)


def copied(tensor):
    """With the same strides, in a storage of its own."""
    span = Layout.of(tensor).span_bytes // tensor.itemsize
    return (
        tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    )


class Collector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.cases = defaultdict(dict)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        case, known = Case(func, args, kwargs or {}), self.cases[func]
        dense = all(x.layout == torch.strided and not x.is_complex() for x in case.tensors)
        wanted = dense and len(known) != CASES_OF_AN_OPERATOR and not operators.traits_of(func).view
        before = case.copy() if wanted else None
        result = func(*args, **case.kwargs)
        if before and all(
            x.layout == torch.strided for x in leaves(result) if isinstance(x, Tensor)
        ):
            known.setdefault(repr(before), before)
        return result


@pytest.fixture(scope="module")
def cases():
    """By operator."""
    flags = torch.backends.__allow_nonbracketed_mutation_flag
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.__allow_nonbracketed_mutation_flag = flags  # the import turns it off
    collector = Collector()
    with warnings.catch_warnings(action="ignore"):
        for entry in op_db:
            if entry.supports_dtype(torch.float64, "cpu") and not entry.name.startswith(LEFT_OUT):
                samples = entry.sample_inputs("cpu", torch.float64, entry.supports_autograd)
                for sample in itertools.islice(samples, SAMPLES_OF_AN_ENTRY):
                    with collector, contextlib.suppress(RuntimeError):
                        _forward_and_backward(entry, sample)
    return {func: list(found.values()) for func, found in collector.cases.items() if found}


def _forward_and_backward(entry, sample):
    results = leaves(entry(sample.input, *sample.args, **sample.kwargs))
    roots = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
    torch.autograd.backward(roots, [torch.randn_like(root) for root in roots])


def each(cases):
    return itertools.chain.from_iterable(cases.values())


def close(ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    return all(
        a.shape == b.shape and torch.allclose(a, b, 1e-7 * 1e4 ** (a.itemsize < 8), 1e-7, True)
        for a, b in pairs
    )


def in_two_parts(case, labels, label):
    """The results put together from two parts, or None if the sizes allow no such split."""
    operand_labels, result_labels = labels
    made = [value.layout.shape for value in case.call.outputs if value is not None]
    shapes = [*(x.shape for x in case.tensors), *made]
    pairs = zip(shapes, (*operand_labels, *result_labels), strict=True)
    sizes = {shape[names.index(label)] for shape, names in pairs if label in names} - {1}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        return None
    if case.call.writes:
        result_labels = operand_labels[:1]
    first, second = (_part(case, labels, label, *extent) for extent in ((0, 1), (1, size - 1)))
    if scattering(case.call) and label not in operand_labels[0]:
        return second.on([*first.run(), *second.tensors[1:]]).run()
    parts = first.run(), second.run()
    return [
        torch.cat(pair, names.index(label)) if label in names else pair[0] + pair[1]
        for *pair, names in zip(*parts, result_labels, strict=True)
    ]


def _part(case, labels, label, start, length):
    def narrowed(x, names):
        split = label in names and x.shape[names.index(label)] != 1
        piece = x.narrow(names.index(label), start, length) if split else x
        return piece.contiguous() if x.is_contiguous() and not follows_strides(case.call) else piece

    part = case.on(map(narrowed, case.tensors, labels[0]))
    if (at := SIZE_ARGUMENT.get(case.func)) is not None:
        shape = [
            length if name == label else n
            for n, name in zip(case.args[at], labels[1][0], strict=True)
        ]
        part.args = *part.args[:at], shape, *part.args[at + 1 :]
    return part


def test_a_call_gives_the_same_in_the_parts_that_its_rule_allows(cases):
    checked, wrong = Counter(), []
    for case in each(cases):
        if case.func is aten.empty_strided.default or not (labels := rule(case.call)):
            continue
        for label in set(itertools.chain(*labels[0], *labels[1])) - {None}:
            try:
                joined = in_two_parts(case, labels, label)
            except (RuntimeError, ValueError) as error:
                wrong.append((case, label, error))
                continue
            if joined is not None:
                checked[case.func] += 1
                wrong += [] if close(joined, case.run()) else [(case, label)]
    assert not wrong
    assert len(checked) > 200
    assert checked[aten._scaled_dot_product_flash_attention_for_cpu_backward.default]


def test_a_call_scales_with_the_arguments_in_which_it_is_listed_as_linear(cases):
    def doubled(x):
        return copied(2 * x) if isinstance(x, Tensor) else 2 * x

    checked, wrong = set(), []
    for case in each(cases):
        for choice in linear_arguments(case.call):
            scaled = [x for at in choice for x in leaves(case.args[at])]
            tensors = [x for x in scaled if isinstance(x, Tensor)]
            if not tensors or any(x.dtype != torch.float64 for x in (*tensors, *case.run())):
                continue
            args = [map_operands(doubled, x) if n in choice else x for n, x in enumerate(case.args)]
            checked.add(case.func)
            same = close(Case(case.func, tuple(args), case.kwargs).run(), map(doubled, case.run()))
            wrong += [] if same else [(case, choice)]
    assert not wrong
    assert len(checked) > 50


def overwritten(case, target):
    """The result of writing over `target`, and how many fewer bytes that allocates."""
    func, kwargs = inplace.overwriting(case.call, target)
    case, position = case.copy(), [ref.value for ref in case.call.refs].index(target)
    tensor = case.tensors[position]
    out = {name: tensor for name, x in kwargs.items() if type(x) is Ref and x.value is target}
    usual_bytes = allocated_bytes(case.func, case.args, case.kwargs)
    return tensor, usual_bytes - allocated_bytes(func, case.args, case.kwargs | out)


def allocated_bytes(func, args, kwargs):
    with allocations(torch.device("cpu")) as changes:
        func(*args, **kwargs)
    return sum(change for change in changes if change > 0)


def in_type(case, dtype):
    """A call on one tensor also comes with many more elements, to show any other rounding."""
    tensors = [x.to(dtype) if x.dtype == torch.float64 else x for x in case.tensors]
    yield case.on(tensors)
    if len(tensors) == 1 and tensors[0].dim():
        yield case.on([torch.randn(32 * len(tensors[0]), *tensors[0].shape[1:], dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_result_written_over_an_input_is_the_same_and_needs_no_copy(cases, dtype):
    listed = {*inplace._OUT_FORMS, *inplace._ROW_FORMS, *inplace._IN_PLACE_FORMS}
    checked, wrong = set(), []
    for case in (new for func in listed for old in cases[func] for new in in_type(old, dtype)):
        for target in inplace.overwritable(case.call):
            (result, saved_bytes), (wanted,) = overwritten(case, target), case.run()
            same = torch.allclose(result, wanted, 0, 0, equal_nan=True)
            wrong += [] if same and saved_bytes >= wanted.nbytes else [(case, same, saved_bytes)]
            checked.add(case.func)
    assert not wrong
    assert checked == listed


def traced(case):
    """The call on fake tensors, or None for one that a trace refuses."""
    with FakeTensorMode(), contextlib.suppress(Untraceable, RuntimeError, AssertionError):
        layouts = map(Layout.of, case.tensors)
        fakes = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in layouts]
        return case.recorded(FakeRecorder(), fakes)
    return None


def predicted_bytes(call, costs):
    """For each result. None if measuring shows that the trace has the wrong strides."""
    for value in call.reads:
        value.external = True
    lowering = Lowering(Step(tuple(call.reads), (), (call,)), {}, costs)
    lowering.measure(math.inf)
    nbytes = dict(zip(lowering.values, lowering.problem.tensor_bytes, strict=True))
    return nbytes if lowering.layouts_hold({}) else None


def test_a_traced_result_has_the_storage_and_the_strides_that_were_predicted(cases, monkeypatch):
    monkeypatch.setattr("autoremat.cost.measure._MOST_REPEATS", 2)
    costs, checked, wrong = Costs(torch.device("cpu")), set(), []
    for found in cases.values():
        largest = sorted(found, key=lambda case: -sum(x.numel() for x in case.tensors))
        for case in largest[:MEASURED_CASES]:
            call = None if case.call.writes else traced(case)
            if not call or not (nbytes := predicted_bytes(call, costs)):
                continue
            checked.add(case.func)
            for value, real in zip(call.outputs, case.call.outputs, strict=True):
                if value is not None and real is not None:
                    alike = value.layout.shape == real.layout.shape
                    alike &= value.layout.agrees_with(real.layout.strides)
                    wrong += [] if alike and nbytes[value] >= real.nbytes else [(case, value, real)]
    assert not wrong
    assert len(checked) > 400
