"""Cost: the bytes, FLOPs, time and workspace of each call, gathered into a `Problem`."""
