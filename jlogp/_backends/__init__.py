"""The implementations of a sweep. Each is a `jlogp._sweep.backend.Backend`."""
