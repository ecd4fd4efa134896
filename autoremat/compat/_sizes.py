"""The SymPy functions in which PyTorch writes integer sizes."""

from torch.utils._sympy.functions import FloorDiv, Max, Min

__all__ = ["FloorDiv", "Max", "Min"]
