"""MLX checkpoints."""
