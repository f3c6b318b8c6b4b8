"""Summaries of checkpoints, and of the plans and manifests that quantizers write. Nothing here imports torch."""
