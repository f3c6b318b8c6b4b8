"""Findings from a checkpoint's headers and small tensors. Only `live` imports torch."""
