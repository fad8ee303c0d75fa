"""Small tools for a training loop."""

from jlogp.training.data import Dataset
from jlogp.training.memory import log_memory_and_time
from jlogp.training.metrics import r_squared, shapes_match, smooth
from jlogp.training.precision import Step, initial_loss_scale, mixed_precision
from jlogp.training.scaling import optimal_n_tokens

__all__ = [
    "Dataset",
    "Step",
    "initial_loss_scale",
    "log_memory_and_time",
    "mixed_precision",
    "optimal_n_tokens",
    "r_squared",
    "shapes_match",
    "smooth",
]
