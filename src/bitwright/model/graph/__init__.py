"""A model's structure, traced without its weights. `roles`, `selection` and `settings` do not import torch."""
