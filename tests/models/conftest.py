from tests.backends.roster import backend  # noqa: F401
