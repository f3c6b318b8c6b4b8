"""Run a model a block at a time, or hold it whole to generate text."""
