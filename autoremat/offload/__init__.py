"""Offload: saved tensors wait in host memory between the forward pass and their first use."""
