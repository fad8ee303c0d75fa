"""Logits that have not been computed: heads, and the layout of a vocabulary."""
