"""{{ pack_of(cookiecutter).kind.description }} for uzaLEAT."""
