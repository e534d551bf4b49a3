"""What a model learns from its data."""
