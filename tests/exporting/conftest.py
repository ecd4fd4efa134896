"""The C++ programs, each built once. They read any export, since an export's code is data."""

import shutil
from pathlib import Path

import pytest
import steps
import torch
from torch import nn

import autoremat
from autoremat.exporting import CMAKE_FILE

_DRIVER_PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(driver LANGUAGES CXX)
include("{CMAKE_FILE}")
add_executable(driver "{Path(__file__).with_name("driver.cpp")}")
target_compile_options(driver PRIVATE -Wall -Wextra -Werror)
target_link_libraries(driver PRIVATE autoremat ${{CMAKE_DL_LIBS}})
"""


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "CMakeLists.txt").write_text(_DRIVER_PROJECT)
    return steps.build(folder, "driver")


@pytest.fixture(scope="session")
def train_program(tmp_path_factory):
    """The `train` of an export that was moved before it was built."""
    root = tmp_path_factory.mktemp("train")
    autoremat.export(nn.Linear(4, 4), root / "first", torch.ones(1, 4), "libtorch", "min")
    return steps.build(Path(shutil.move(root / "first", root / "moved on")), "train")
