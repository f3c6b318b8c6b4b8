"""Turn text and images into calibration tokens."""

#: The fewest tokens that a calibration may have.
MIN_TOKENS = 16
