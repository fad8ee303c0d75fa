"""Logits that have not been computed yet: the heads that describe them, and the layout of a padded vocabulary."""
