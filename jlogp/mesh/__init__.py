"""Run a function of one device's shard wherever the arrays are: split the work, sweep, and merge row statistics."""

from jlogp.mesh.shard import Shard, Task, Tokens, replicated
from jlogp.mesh.split import manual_axes, run, total_columns

__all__ = ["Shard", "Task", "Tokens", "manual_axes", "replicated", "run", "total_columns"]
