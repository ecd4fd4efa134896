import finetune_distilgpt2 as example
import pytest


def test_pretrained_distilgpt2_follows_eagers_loss_curve():
    try:
        batches = example.tokenize(example.PYTHON_MANUAL, steps=2, rows=2, length=128)
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    expected, eager_bytes = example.finetune(batches)
    losses, peak_bytes = example.finetune(batches, budget := int(0.85 * eager_bytes))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert peak_bytes <= budget
