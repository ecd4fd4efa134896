"""`autoremat::checkpoint`. The scenarios and their assertions are in driver.cpp."""

import pytest
from exporting.runs import run


@pytest.mark.parametrize(
    "scenario",
    [
        "layers",
        "captured",
        "state",
        "nested",
        "second_order",
        "autocast",
        "several_outputs",
        "errors",
    ],
)
def test_checkpoint(driver, scenario):
    assert run(driver, f"checkpoint_{scenario}") == "passed\n"
