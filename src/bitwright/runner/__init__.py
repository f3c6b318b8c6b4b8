"""Run a Transformers model one block at a time, in float32, from lazily loaded weights."""
