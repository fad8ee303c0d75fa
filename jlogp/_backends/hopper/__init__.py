"""A fused kernel for Hopper GPUs. Its modules import Pallas, so they are imported only when a call needs them."""
