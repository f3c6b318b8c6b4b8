"""The forward and backward pass over the calibration text, and the Hessians that they leave. Start at hessians.py."""
