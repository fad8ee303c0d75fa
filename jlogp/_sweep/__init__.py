"""One device's work: reduce tiles of logits to a few numbers a row, and differentiate that."""
