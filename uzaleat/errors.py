"""The one exception that uzaLEAT raises on purpose."""


class UzaleatError(Exception):
    """A failure that the user can mend. Its text names the cause and, where there is one, the next thing to do."""


class OptionError(UzaleatError):
    """An option with a value that it cannot have, or options that exclude each other."""
