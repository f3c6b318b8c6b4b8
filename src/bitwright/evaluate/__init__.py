"""Run any artifact beside its source, and measure the difference."""
