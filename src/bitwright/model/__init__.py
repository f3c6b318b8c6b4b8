"""What a model is made of: its traced graph, its weights, and how to run it a block at a time."""
