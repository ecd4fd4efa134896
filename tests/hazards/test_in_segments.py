"""Every scenario gives eager's results when its steps run in segments, as after a graph break."""

import pytest
import torch
from fuzz.forcing import in_segments, kinds_that_ran
from hazards import further, reported  # noqa: F401 (they file their cases)
from hazards.harness import CASES, differences, identity
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import autoremat

pytestmark = pytest.mark.cpu

STAY_ON_THE_TAPE = {
    # Their one graph computes with a tensor that it updates, or returns a view of an output.
    "buffer_read_then_updated",
    "codebook_updated_through_data",
    "embedding_renormalized_in_forward",
    "input_mutated_by_forward",
    "instance_norm_statistics",
    "output_mutated_by_caller",
    "spectral_and_weight_norm",
    "weight_clamped_in_forward",
    "weights_set_by_pre_hooks",
    # Their one graph has operators that are not traced.
    "lstm_with_carried_state",
    "packed_sequences",
    "sparse_embedding_gradient",
    # Each step takes another path, or shares its backward pass with another step.
    "failed_backward_then_recovery",
    "layer_drop_by_torch",
    # They run under a checkpoint, hooks or a mode that must see each operator.
    "anomaly_detection",
    "callers_saved_tensor_hooks",
    "forward_mode",
    "model_with_own_checkpoints",
    "wrapped_in_a_checkpoint",
}
if torch.__version__ < "2.14":
    STAY_ON_THE_TAPE |= {"gradient_inside_forward", "many_instances"}
    STAY_ON_THE_TAPE |= {"channels_last_later", "batchnorm_running_stats"}
DEPEND_ON_THE_SCHEDULER = {"calls_from_several_threads"}


def rehearsed(model):
    """Segments follow a surveyed step, so a model's first call is preceded by one on copies."""
    model.rehearsal = model.register_forward_pre_hook(rehearse, with_kwargs=True).id
    return model


def rehearse(model, args, kwargs):
    del model._forward_pre_hooks[vars(model).pop("rehearsal")]
    args, kwargs = tree_map_only(Tensor, copy_of, (args, kwargs))
    outputs = tree_leaves(model.forward(*args, **kwargs))
    if means := [x.mean().real for x in outputs if isinstance(x, Tensor) and x.requires_grad]:
        sum(means).backward()
        model.zero_grad()


def copy_of(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


@pytest.mark.parametrize("name", [x for x in CASES if x not in DEPEND_ON_THE_SCHEDULER])
def test_matches_eager(name):
    torch.compiler.reset()  # the cases share code, on which Dynamo keeps its graph breaks
    prepared = identity if name in STAY_ON_THE_TAPE else rehearsed
    expected = CASES[name](prepared)
    with in_segments(), kinds_that_ran() as kinds:
        actual = CASES[name](lambda model: prepared(autoremat.optimize(model, "min")))
    difference = next(differences(actual, expected, "result"), None)
    assert not difference, difference
    assert "traced" not in kinds
    assert ("recorded" if name in STAY_ON_THE_TAPE else "segments") in kinds
