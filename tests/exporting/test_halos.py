"""Loops over slabs, with their halos and size arithmetic, run in both formats."""

import torch
from exporting.runs import Case, export_both, program, require_as_eager
from torch import nn


def test_a_wide_image_in_slabs(tmp_path, driver):
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.Tanh()),
        *(nn.AvgPool2d(3, 2, 1), nn.Conv2d(16, 2, 3, stride=2)),
    )
    images = torch.randn(1, 1, 251, 128)
    export_both(model, tmp_path, images, budget="min")
    assert "chunks of pixels" in "".join(program(tmp_path / "python")["plans"][0]["notes"])
    require_as_eager(model, tmp_path, driver, Case((images,)))
