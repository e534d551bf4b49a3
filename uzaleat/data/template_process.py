"""Renders chat templates for template.py, as a script: one line of JSON in, and one out.

Jinja's sandbox keeps a template from Python's objects, but not from running for ever or filling the memory. Only the
limits of a process do that.
"""

import functools
import json
import resource
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Template

MOST_SECONDS = 2  # of processor time, for one conversation
MOST_BYTES = 2**28
MOST_MESSAGE_CHARS = 200


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)


def render(template: str, messages: list[dict[str, str]], reply_prompt: bool) -> str:
    return _compiled(template).render(messages=messages, add_generation_prompt=reply_prompt)


def _confine() -> None:
    """From here on the process can open no file or socket, so what Jinja imports late is imported first."""
    import encodings.unicode_escape, html, pprint, textwrap  # noqa: E401, F401, I001
    import jinja2.constants, jinja2.debug, jinja2.sandbox  # noqa: E401, F401

    limits = {resource.RLIMIT_AS: MOST_BYTES, resource.RLIMIT_NOFILE: 0, resource.RLIMIT_NPROC: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, wherever it is


def _answer(template: str, messages: list[dict[str, str]], reply_prompt: bool, most_chars: int) -> dict[str, str]:
    try:
        text = render(template, messages, reply_prompt)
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
