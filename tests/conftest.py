import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["on_cuda"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# On some CPUs, importing bitsandbytes would download a kernel for inference.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"

# Otherwise pytest gives this logger a handler, which turns on Dynamo's slow structured logging.
_trace_log = logging.getLogger("torch.__trace")
_trace_log.propagate = _trace_log.disabled = True


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def estimated_times():
    """Kernels get their roofline's time, so that no plan depends on the machine's load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autoremat.cost.measure._seconds", lambda *_: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each measured peak starts with a collection, which would search every imported library."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    """autoremat logs an error of its own and carries on. A test that expects one clears caplog."""
    yield
    records = caplog.get_records("call")
    errors = [r for r in records if r.name.startswith("autoremat") and r.levelno >= logging.ERROR]
    assert not errors, caplog.handler.format(errors[0])


@pytest.fixture
def recorded(monkeypatch):
    """Makes every step take the recorded path."""
    monkeypatch.setattr("autoremat.run.runner._obstacle", lambda _: "the test says so")


@pytest.fixture(params=["default", "recorded"])
def capture(request):
    """Runs a test as users would, traced where that can be, and again with every step recorded."""
    if request.param == "recorded":
        request.getfixturevalue("recorded")
    return request.param
