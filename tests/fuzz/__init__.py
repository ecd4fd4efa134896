"""A differential fuzzer: random float64 networks, run in eager and under every kind of plan."""
