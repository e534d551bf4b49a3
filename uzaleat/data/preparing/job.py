"""One preparation of data, and the child process that it runs in.

The parsers and the BPE trainer keep much of the memory that they take, and only a process that ends gives it back.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uzaleat.data.preparing.allowance import Allowance
from uzaleat.data.reading import RecordTooLargeError
from uzaleat.data.source import Source
from uzaleat.errors import UzaleatError

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Job:
    source: Source
    tokenizer: dict[str, Any] | None  # None: train one
    vocab: int
    draft: Path
    allowance: Allowance
    masked: bool  # the tokenizer gains a mask token
    tokenizes: bool = True  # else it only trains


@dataclass(frozen=True)
class Measuring:
    source: Source
    enough: float  # bytes of text, after which it stops reading
    memory: int | None
    draft: Path


def run_in_child(job: Job | Measuring, progress: Progress | None) -> dict[str, Any]:
    """Sends the job to the worker's input, and follows the events on its output, a JSON line each, to the result."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "TOKENIZERS_PARALLELISM": "true",
        "RAYON_NUM_THREADS": str(job.allowance.threads if isinstance(job, Job) else 1),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own keeps 20 MB more
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-m", "uzaleat.data.preparing.worker"]
    log = job.draft / "log"
    with log.open("wb") as errors:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment)
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError), child:  # a child that died early is explained below
        try:
            pickle.dump(job, child.stdin)
            child.stdin.flush()  # and left open: the worker ends when it closes
            for line in child.stdout:
                match json.loads(line) if line.endswith(b"\n") else None:
                    case ["progress", stage, share] if progress:
                        progress(stage, share)
                    case ["too large", text]:
                        raise RecordTooLargeError(text)
                    case ["error", text]:
                        raise UzaleatError(text)
                    case ["result", dict(result)]:
                        return result
            child.wait()
        finally:
            child.kill()
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    last_words = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    cause = "it was killed, perhaps for lack of memory" if child.returncode == -signal.SIGKILL else last_words
    raise UzaleatError(f"Preparing the data failed: {cause or f'exit status {child.returncode}'}.")
