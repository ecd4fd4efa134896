"""A pytest plugin. `--cuda` runs the CUDA tests and the hazards, with CUDA as the default device.

Without it the CUDA tests are left out. They are those in tests/cuda, and those marked `cuda`.
"""

import warnings

import mockgpu
import pytest
import torch

MARKERS = {
    "cpu": "a hazard that is left out with --cuda",
    "cuda": "runs only with --cuda",
    "mock": "a CUDA test that needs the mock's counters or settings",
    "slow": "a CUDA test at full size. `make test-sizes` runs it",
    "card": "a CUDA test of what the mock does not model. `make gpu` runs it",
}


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the CUDA tests, and the hazards")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if not config.getoption("cuda"):
        return
    if not torch.cuda.is_available():
        raise pytest.UsageError("--cuda needs a GPU, or `python -m mockgpu -m pytest`")
    if mockgpu.ACTIVE:
        mockgpu.install()
    # `torch.set_default_device` is a function mode, under which steps take other paths.
    with warnings.catch_warnings(action="ignore"):
        torch.set_default_tensor_type(torch.cuda.FloatTensor)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("cuda"):
        terminalreporter.write_line(f"These tests ran on: {torch.cuda.get_device_name()}")


def pytest_collection_modifyitems(config, items):
    kept, left_out = [], []
    for item in items:
        marks, folder = {mark.name for mark in item.iter_markers()}, item.path.parent.name
        needs_cuda = folder == "cuda" or not marks.isdisjoint({"cuda", "mock", "card"})
        on_either = folder == "hazards" and "cpu" not in marks
        wanted = needs_cuda or on_either if config.getoption("cuda") else not needs_cuda
        (kept if wanted else left_out).append(item)
        if "mock" in marks and not mockgpu.ACTIVE:
            item.add_marker(pytest.mark.skip(reason="needs the mock GPU"))
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True)
def empty_cache(pytestconfig):
    """A peak depends on the cached blocks, and so would depend on the order of the tests."""
    if pytestconfig.getoption("cuda"):
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_device_side_assert(pytestconfig):
    """On a card it would end the process."""
    watched = mockgpu.ACTIVE and pytestconfig.getoption("cuda")
    before = watched and mockgpu.asserts()
    yield
    assert not watched or mockgpu.asserts() == before, "a kernel got data that it rejects"
