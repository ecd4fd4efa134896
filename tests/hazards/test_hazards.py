"""Every scenario gives eager's results at the lowest peak, whichever way its steps run."""

import pytest
from hazards import further, reported  # noqa: F401 (they file their cases)
from hazards.harness import CASES, differences, identity

import autoremat

ENDS_IN_AN_ERROR = {"saved_input_edited_is_an_error", "saved_output_edited_is_an_error"}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, capture):
    models = []

    def wrap(model):
        models.append(model)
        return autoremat.optimize(model, "min")

    expected = CASES[name](identity)
    difference = next(differences(CASES[name](wrap), expected, "result"), None)
    assert not difference, difference
    if name not in ENDS_IN_AN_ERROR:
        assert any(autoremat.get_stats(model).ops_recomputed for model in models)
