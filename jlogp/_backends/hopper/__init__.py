"""Accelerator kernels. Each imports Pallas, so it is imported only when an `implementation` names it."""
