"""Read and write checkpoints and work files, here or on a server.

The modules that find files and parse headers do not import torch, so that `audit` and `inspect` start quickly.
"""
