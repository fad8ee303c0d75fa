"""One device's work: reduce tiles of logits to a few numbers a row, and take gradients back through them."""

from jlogp.sweep.autodiff import sweep, take
from jlogp.sweep.batch import Batch
from jlogp.sweep.forward import Job, Summary
from jlogp.sweep.source import Source

__all__ = ["Batch", "Job", "Source", "Summary", "sweep", "take"]
