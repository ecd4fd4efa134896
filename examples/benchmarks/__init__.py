"""The models, the peers and the scripts behind docs/benchmarks.md."""
