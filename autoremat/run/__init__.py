"""Run: a training step under its plan, joined to autograd."""
