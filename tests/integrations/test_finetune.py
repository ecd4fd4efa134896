import finetune_distilgpt2 as example
import pytest


def test_pretrained_distilgpt2_follows_eagers_loss_curve():
    try:
        rows = example.tokenize(example.NAME, example.PYTHON_MANUAL, rows=6, length=128)
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    expected, eager_bytes, _ = example.finetune(batches := rows.split(5), "no")
    losses, peak_bytes, _ = example.finetune(batches, "no", budget := int(0.85 * eager_bytes))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert peak_bytes <= budget
