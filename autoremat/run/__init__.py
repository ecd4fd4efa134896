"""Attaches to a model, and runs each of its calls under a plan, joined to autograd."""
