"""Shift the last matrix of each sublayer, before it is rounded, to make up for the rounding before it."""
