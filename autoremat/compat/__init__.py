"""All that depends on PyTorch's internals, on a kind of device, or on another library."""
