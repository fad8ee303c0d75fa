"""What every layer needs of JAX: shape checks, mesh axes, and traced functions."""
