"""Hugging Face checkpoints: reading them from a folder or the hub, and writing them."""
