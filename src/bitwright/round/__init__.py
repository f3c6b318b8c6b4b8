"""Round each matrix to its scheme and, at max effort, make up for the rounding before it."""
