"""The formats that Transformers, vLLM and SGLang load."""
