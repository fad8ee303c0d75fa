"""Run a function of one device's shard wherever the arrays are: split the work, sweep, and merge row statistics."""

from jlogp._mesh.shard import Shard
from jlogp._mesh.split import manual_axes, run, total_columns
from jlogp._mesh.task import Task, Tokens, replicated

__all__ = ["Shard", "Task", "Tokens", "manual_axes", "replicated", "run", "total_columns"]
