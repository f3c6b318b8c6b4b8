"""Where a GGUF's tensor layout and metadata come from: Bitwright's own tables, or llama.cpp's converter."""
