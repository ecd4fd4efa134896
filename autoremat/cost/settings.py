"""The settings under which a kernel may take another time, or another workspace."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch


def backend_settings() -> Hashable:
    """A key for whatever was measured or planned. It is cheap enough to take at every step."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        (mkldnn.enabled, mkldnn.deterministic),
        (mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision),
    )
