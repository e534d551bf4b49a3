"""Renders chat templates for template.py, as a script: one line of JSON in, and one out.

Jinja's sandbox keeps a template from Python's objects, but not from running for ever or filling the memory. Only the
limits of a process do that.
"""

import functools
import json
import re
import resource
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

MOST_SECONDS = 2  # of processor time, for one conversation
MOST_BYTES = 2**28
MOST_MESSAGE_CHARS = 200


# These tags mark the answers for transformers, and write nothing.
_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    offered = {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
    return jinja.from_string(_GENERATION.sub(r"\1\2with\3", template), offered)


def render(template: str, variables: Mapping[str, object]) -> str:
    return _compiled(template).render(variables)


def _confine() -> None:
    """From here on the process can open no file or socket, so what Jinja imports late is imported first."""
    import encodings.unicode_escape, html, pprint, textwrap  # noqa: E401, F401, I001
    import jinja2.constants, jinja2.debug, jinja2.ext, jinja2.sandbox  # noqa: E401, F401

    limits = {resource.RLIMIT_AS: MOST_BYTES, resource.RLIMIT_NOFILE: 0, resource.RLIMIT_NPROC: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, wherever it is


def _answer(template: str, variables: Mapping[str, object], most_chars: int) -> dict[str, str]:
    try:
        text = render(template, variables)
        if len(text) > most_chars:
            return {"error": f"it wrote {len(text):,} characters, and the limit is {most_chars:,}"}
        return {"text": text}
    except MemoryError:
        return {"error": f"it needs more than its limit of {MOST_BYTES >> 20} MiB of memory"}
    except Exception as error:  # it is a stranger's program, and may fail in any way
        return {"error": str(error)[:MOST_MESSAGE_CHARS]}


if __name__ == "__main__":
    _confine()
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        print(json.dumps(_answer(*json.loads(line))), flush=True)
