"""The package that holds libelman.so."""
