"""The package that holds libadagrad.so."""
