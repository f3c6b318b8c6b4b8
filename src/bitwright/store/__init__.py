"""Lazy access to safetensors checkpoints, here or on a server. Only `tensors` and `writer` import torch."""
