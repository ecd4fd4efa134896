"""Every scenario gives eager's results at the lowest peak, whichever way its steps run."""

import mockgpu
import pytest
import torch
from hazards import further, reported  # noqa: F401 (they file their cases)
from hazards.harness import CASES, differences, identity

import autoremat

ENDS_IN_AN_ERROR = {"saved_input_edited_is_an_error", "saved_output_edited_is_an_error"}
SHARE_MEMORY_WITH_NUMPY = {"input_refilled_through_numpy", "function_through_numpy"}
BEYOND_THE_MOCK = {"complex_and_sparse_operands", "packed_sequences", "lstm_with_carried_state"}


def marked(name):
    if mockgpu.ACTIVE and name in BEYOND_THE_MOCK:
        return pytest.param(name, marks=pytest.mark.skip("the mock has no sparse or RNN values"))
    return pytest.param(name, marks=[pytest.mark.cpu] if name in SHARE_MEMORY_WITH_NUMPY else [])


@pytest.mark.parametrize("name", [*map(marked, CASES)])
def test_matches_eager(name, capture):
    models = []

    def wrap(model):
        models.append(model)
        return autoremat.optimize(model, "min")

    expected = CASES[name](identity)
    difference = next(differences(CASES[name](wrap), expected, "result"), None)
    assert not difference, difference
    offloaded = name == "callers_saved_tensor_hooks" and torch.empty(0).is_cuda
    if name not in ENDS_IN_AN_ERROR and not offloaded:
        assert any(autoremat.get_stats(model).ops_recomputed for model in models)
