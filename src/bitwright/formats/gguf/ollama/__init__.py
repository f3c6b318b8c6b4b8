"""Write the Modelfile from which Ollama creates a model, and say which releases of Ollama load it."""
