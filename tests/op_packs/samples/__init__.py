"""A pack of ops for the tests."""
