"""Capture: from a model's Python to a list of ATen calls, forward and backward."""
