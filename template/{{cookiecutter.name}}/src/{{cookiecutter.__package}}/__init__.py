"""A model pack for uzaLEAT."""
