import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def offline(monkeypatch):
    """TRL reports each new trainer to the Hub, and sentence-transformers looks models up there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
