"""Read a checkpoint that any tool wrote, as the float tensors that it stands for."""
