"""Tools for the authors of models."""
