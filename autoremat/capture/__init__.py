"""Captures a model's Python as a list of ATen calls, forward and backward."""
