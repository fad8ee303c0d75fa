"""One device's work: reduce tiles of logits to a few numbers a row, and take gradients back through them."""

from jlogp._sweep.autodiff import sweep, take
from jlogp._sweep.batch import Batch
from jlogp._sweep.forward import Job, Summary
from jlogp._sweep.source import Source

__all__ = ["Batch", "Job", "Source", "Summary", "sweep", "take"]
