"""Round each matrix to its scheme and, at max effort, correct for the rounding before it. Start at quantize.py."""
