"""A tokenizer as llama.cpp holds it, and the ways in which that differs from the source's."""
