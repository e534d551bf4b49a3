"""The package that holds libexperts.so."""
