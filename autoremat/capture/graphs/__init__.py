"""Captures a step with TorchDynamo, and traces its backward pass on fake tensors."""
