from bitwright.formats.gguf.container import as_checkpoint as as_checkpoint  # SHIM
