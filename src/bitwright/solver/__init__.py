"""The solver: tensors in, tensors out. Nothing here knows an architecture or a file format."""
