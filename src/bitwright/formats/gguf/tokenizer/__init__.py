"""Write a tokenizer as llama.cpp holds it, and report how that differs from the source's.

Throughout, `described` is the content of a tokenizer.json, as `Tokenizer.describe` returns it.
"""
