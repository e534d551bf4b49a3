"""Runs untrusted input in a child process that has limits of time and memory, and can open no file or socket.

The child runs this file as a script, without the package. Each call is one line of JSON in, and one out.
"""

import atexit
import json
import os
import resource
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

MAX_SECONDS = 2  # of processor time
MAX_BYTES = 2**28
MAX_MESSAGE_CHARS = 200
OUT_OF_MEMORY = f"it needs more than its limit of {MAX_BYTES >> 20} MiB of memory"

_ENDINGS: dict[int | None, str] = {
    -signal.SIGPROF: f"it ran past its limit of {MAX_SECONDS} seconds",
    -signal.SIGABRT: OUT_OF_MEMORY,  # as Rust ends when it gets none
    None: "its process did not start",
}


class Sandbox:
    """A child that starts at the first call, and runs the `TASKS` of a script after its `IMPORTS`."""

    def __init__(self, script: str, subject: str) -> None:
        self._script, self._subject = script, subject
        self._forget()
        atexit.register(self._end)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def _end(self) -> int | None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
        return process.returncode if process else None

    def failure(self, reason: str) -> Exception:
        from uzaleat.errors import UzaleatError

        return UzaleatError(f"The model's {self._subject} failed: {reason}")

    def call(self, task: str, seconds: float, *arguments: object) -> Any:
        """Runs one of the tasks. It has `seconds` of processor time, and what earlier calls left over."""
        with self._lock:
            try:
                answer = json.loads(self._exchange(json.dumps([task, seconds, arguments]).encode() + b"\n"))
            except (OSError, ValueError):
                status = self._end()
                raise self.failure(_ENDINGS.get(status, f"its process ended with status {status}")) from None
            except BaseException:  # such as Ctrl-C, after which this answer would be taken for the next
                self._end()
                raise
        if "error" in answer:
            raise self.failure(answer["error"])
        return answer["result"]

    def _exchange(self, request: bytes) -> bytes:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", __file__, self._script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A locale's files, threads and a backtrace would each count as memory.
            env=os.environ | {"LC_ALL": "C", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is not meant for it
        )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return self._process.stdout.readline()


def _confine(imports: str) -> None:
    """From here on the process can open no file or socket, so whatever it will need is imported first."""
    for module in imports.split():
        import_module(module)
    limits = dict.fromkeys([resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE], 0)
    for kind, most in (limits | {resource.RLIMIT_AS: MAX_BYTES}).items():
        with suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, wherever it is


def _answer(task: Callable[..., object], seconds: float, arguments: list[object]) -> dict[str, object]:
    """Unused time carries over, up to MAX_SECONDS. So many slow calls meet the limit as one would."""
    left = signal.getitimer(signal.ITIMER_PROF)[0] or MAX_SECONDS
    signal.setitimer(signal.ITIMER_PROF, max(seconds, min(left + seconds, MAX_SECONDS)))
    try:
        return {"result": task(*arguments)}
    except MemoryError:
        return {"error": OUT_OF_MEMORY}
    except BaseException as error:  # it is a stranger's program, and a panic in Rust is no Exception
        return {"error": str(error)[:MAX_MESSAGE_CHARS]}


if __name__ == "__main__":
    script = runpy.run_path(sys.argv[1])
    _confine(script["IMPORTS"])
    for name, *request in map(json.loads, sys.stdin):
        print(json.dumps(_answer(script["TASKS"][name], *request)), flush=True)
