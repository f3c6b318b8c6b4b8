"""Calibration text, the forward and backward pass over it, and the statistics that they leave."""
