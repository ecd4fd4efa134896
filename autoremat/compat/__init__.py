"""Compat: PyTorch's private names, its devices, and how other libraries wrap a model."""
