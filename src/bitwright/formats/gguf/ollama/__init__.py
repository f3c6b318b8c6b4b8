"""The Modelfile, and the releases of Ollama that load it."""
