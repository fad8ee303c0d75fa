"""Run a function of one device's shard wherever the arrays are: split the work, sweep, and merge row statistics."""

from jlogp.mesh.shard import Shard, Task, Tokens
from jlogp.mesh.split import run, total_columns

__all__ = ["Shard", "Task", "Tokens", "run", "total_columns"]
