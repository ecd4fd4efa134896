"""Every scenario gives eager's results at the lowest peak, whichever way its steps run."""

import mockgpu
import pytest
import torch
from fuzz.forcing import kinds_that_ran
from hazards import further, reported  # noqa: F401 (they file their cases)
from hazards.harness import CASES, differences, identity

import autoremat

ENDS_IN_AN_ERROR = {"saved_input_edited_is_an_error", "saved_output_edited_is_an_error"}
SHARE_MEMORY_WITH_NUMPY = {"input_refilled_through_numpy", "function_through_numpy"}
BEYOND_THE_MOCK = {"complex_and_sparse_operands", "packed_sequences", "lstm_with_carried_state"}
DO_NOT_TRACE_WHOLE = {
    "anomaly_detection",
    "batchnorm_cumulative_average",
    "branch_on_tensor_value",
    "buffer_read_then_updated",
    "callers_saved_tensor_hooks",
    "codebook_updated_through_data",
    "complex_and_sparse_operands",
    "embedding_renormalized_in_forward",
    "empty_and_masked_batches",
    "fake_quantization_observers",
    "first_forward_abandoned",
    "forward_mode",
    "function_through_numpy",
    "function_with_effects_and_several_outputs",
    "input_mutated_by_forward",
    "instance_norm_statistics",
    "layer_drop_by_torch",
    "lstm_with_carried_state",
    "mixture_of_experts",
    "numpy_randomness",
    "packed_sequences",
    "private_generator",
    "python_layer_drop",
    "python_random_scales",
    "python_shuffled_layers",
    "queue_overwritten_after_use",
    "reseeded_inside_forward",
    "sparse_embedding_gradient",
    "spectral_and_weight_norm",
    "tensor_hook_on_activation",
    "weight_clamped_in_forward",
    "weights_set_by_pre_hooks",
    "wrapped_in_a_checkpoint",
}
if torch.__version__ < "2.14":  # Dynamo stops at `requires_grad_()`
    DO_NOT_TRACE_WHOLE.add("gradient_inside_forward")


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
    with kinds_that_ran() as kinds:
        difference = next(differences(CASES[name](wrap), expected, "result"), None)
    assert not difference, difference
    if capture == "recorded":
        assert set(kinds) == {"recorded"}
    elif not torch.empty(0).is_cuda:
        assert "traced" in kinds or name in DO_NOT_TRACE_WHOLE
    offloaded = name == "callers_saved_tensor_hooks" and torch.empty(0).is_cuda
    if name not in ENDS_IN_AN_ERROR and not offloaded:
        assert any(autoremat.get_stats(model).ops_recomputed for model in models)
