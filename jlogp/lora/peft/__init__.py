"""Adapters in PEFT's files: `load` and `save`, over the files, their config and a view of the model."""
