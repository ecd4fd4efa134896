"""A quick slice of what `make fuzz` runs, and proof that the fuzzer can see a fault."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from fuzz import layers
from fuzz.compare import Unusable, check
from fuzz.forcing import small_scale
from fuzz.networks import Layer, draw


@pytest.fixture(autouse=True)
def tiny():
    with small_scale():
        yield


def case_with(*head, loss="{x}.logsumexp(-1).mean()"):
    head = tuple(Layer(text, 1, 0) for text in head)
    sizes = {"sizes": ((4, 32),), "width": 8, "classes": 128, "use": "train"}
    return replace(draw(3), body=(), head=head, loss=loss, result="{loss},", scale=0.25, **sizes)


def test_random_networks_match_eager_within_their_budgets():
    tally, faults = Counter(), {}
    for seed in range(30):
        try:
            faults[seed] = check(draw(seed), tally)
        except Unusable:
            tally["unusable"] += 1
    assert not any(faults.values()), {seed: fault for seed, fault in faults.items() if fault}
    assert tally["unusable"] <= 2
    assert tally["segments"] > 0
    assert min(tally["chunked"], tally["traced"], tally["recorded"]) > 30


def test_the_layers_and_losses_run_hundreds_of_operators():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.add(func.overloadpacket)
            return func(*args, **kwargs or {})

    operators = set()
    cases = [case_with(text) for text in dict.fromkeys(itertools.chain(*layers.LAYERS))]
    for case in cases + [case_with(loss=text) for text in layers.LOSSES]:
        network, inputs = case.network(), case.inputs(0)
        with Seen():
            network(*inputs)[0].backward()
    assert len(operators) > 200


@pytest.mark.parametrize(
    ("name", "broken", "layer", "fault"),
    [
        ("passes.linearity._is_linear", lambda *_: True, "Clip.apply({x})", "wrong result"),
        ("cost.costs.Costs.allocated_bytes", lambda _, n: n // 2, "{x}.sin()", "overshoot"),
        ("passes.chunk.made_again", lambda *_: [], "Clip.apply({x})", "no earlier call makes"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, caplog, name, broken, layer, fault):
    assert check(case_with(layer)) is None
    monkeypatch.setattr(f"autoremat.{name}", broken)
    assert fault in check(case_with(layer))
    caplog.clear()


@pytest.mark.parametrize(
    "layer",
    [
        "Penalize.apply({x})",
        "{x} + {x}.gather(2, {ids}[:1, :1, None])",
        "{x} + F.threshold({x}.relu(), 0.5, 0.0)",
        "({x} - {x}.amax(-1, keepdim=True).detach()).softmax(-1).cumsum(0)",
    ],
)
def test_a_rewrite_does_not_go_beyond_its_precondition(layer):
    """A backward that is not linear, an index of one row, a threshold, and a detached maximum."""
    assert check(case_with(layer)) is None


def test_exact_gradients_of_a_product():
    """Autograd has a second formula for it, which a trace would take."""
    assert check(replace(case_with("{x} * {x}[..., :5].prod(-1, keepdim=True)"), seed=2)) is None


def test_a_retained_hidden_state_under_a_head_that_is_sliced_twice():
    """Each slice would get a head of its own, and send the hidden state one gradient too many."""
    case = case_with(loss="{x}[:, :-2].logsumexp(-1).mean() + {x}[:, 2:].square().mean()")
    result = "{loss} + {hidden}.mean(), {hidden}"
    assert check(replace(case, result=result, use="retain the outputs' gradients")) is None


def test_min_covers_the_workspace_of_a_pass_that_kept_what_an_outdated_plan_keeps():
    assert check(draw(4354)) is None


def test_a_segment_that_runs_twice_has_room_for_the_large_storage_of_its_loss():
    assert check(draw(3115)) is None
