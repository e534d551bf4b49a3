"""Standard output, as both Python and C write to it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def silenced() -> Iterator[None]:
    """Drops what is printed meanwhile. The output must have no buffer, as under `python -u`."""
    heard = os.dup(stdout := sys.stdout.fileno())
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stdout)
        yield
    finally:
        os.dup2(heard, stdout)
        os.close(heard)
