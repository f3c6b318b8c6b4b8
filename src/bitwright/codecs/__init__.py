"""Each way to store weights: its bytes, search, encoding and decoding."""
