"""Runs a stranger's chat template or tokenizer rules in a child process that has limits of time and memory."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

from uzaleat.errors import UzaleatError
from uzaleat.tokenizer import sandbox_process

_ENDINGS: dict[int | None, str] = {
    -signal.SIGPROF: f"it ran past its limit of {sandbox_process.MAX_SECONDS} seconds",
    -signal.SIGABRT: sandbox_process.OUT_OF_MEMORY,  # as Rust ends when it gets none
    None: "its process did not start",
}


class Sandbox:
    """Its process starts at the first call, and ends with this one."""

    def __init__(self, subject: Literal["chat template", "tokenizer"]) -> None:
        self._subject = subject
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

    def failure(self, reason: str) -> UzaleatError:
        return UzaleatError(f"The model's {self._subject} failed: {reason}")

    def call(self, task: str, seconds: float, *arguments: object) -> Any:
        """Runs one of `sandbox_process.TASKS`. It has `seconds` of processor time, and what earlier calls left over."""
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
            [sys.executable, "-P", sandbox_process.__file__, self._subject],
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
        line: bytes = self._process.stdout.readline()
        return line
