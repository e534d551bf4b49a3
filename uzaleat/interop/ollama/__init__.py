"""Ollama: the models in its store, and a folder for `ollama create`."""
