"""Benchmarks: `python -m benchmarks [suite ...] [flags]`."""
