"""Turn text and images into calibration tokens."""
