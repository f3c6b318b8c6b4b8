"""AXQuant's plans: their schema, their rules, and translation to and from Bitwright's plans.

`inspect` reads `schema.py` and `rules.py`, so those two must not import torch.
"""
