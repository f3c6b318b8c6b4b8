"""Text and images to calibration tokens."""
