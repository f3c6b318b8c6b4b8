"""The steps that `plan` and `quantize` share, from opening the source to writing the output."""
