"""Summarize checkpoints, and the plans and manifests that quantizers write. Nothing here imports torch.

Each module turns one kind of file into the `Inspection` of `summary.py`.
"""
