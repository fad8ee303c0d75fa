"""Helpers that every layer uses: argument checks, mesh axes, and tools for reading and rebuilding jaxprs."""
