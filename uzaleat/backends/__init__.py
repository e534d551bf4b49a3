"""Backends run plans. They know nothing of models."""
