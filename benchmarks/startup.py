"""Seconds from the command to the end of the first training step, and to the first token of an INT8 SmolLM2.

The clock runs outside the process, and stops at what a terminal shows. The checkout is installed from a wheel, since an
editable install looks for changed kernels at each start. An untimed round first fills the caches.
"""

import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import KEPT, data_file, parser_for, print_heading, print_method, print_row
from benchmarks.published import model_file

ROOT = Path(__file__).resolve().parents[1]
SITE = KEPT / "site"
UZALEAT = [sys.executable, "-m", "uzaleat"]


def install() -> dict[str, str]:
    """The environment in which Python finds that copy, and not the editable one."""
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--upgrade", f"-Cbuild-dir={KEPT / 'wheel'}"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # for meson
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *flags, "--target", SITE, ROOT], env=os.environ | path, check=True
    )
    editable = os.pathsep.join(map(str, ROOT.glob("build/cp*")))
    return os.environ | {"PYTHONPATH": str(SITE), "MESONPY_EDITABLE_SKIP": editable, "TERM": "xterm", "COLUMNS": "100"}


def seconds_until(awaited: bytes, arguments: list[str], environment: dict[str, str]) -> float:
    """Until the command, in an empty folder, shows text that matches. Then it is killed."""
    screen, terminal = pty.openpty()
    with tempfile.TemporaryDirectory() as folder, os.fdopen(screen, "rb", buffering=0) as output:
        shown, began = b"", time.perf_counter()
        with subprocess.Popen(
            [*UZALEAT, *arguments], cwd=folder, env=environment, stdout=terminal, stderr=terminal
        ) as process:
            os.close(terminal)
            try:
                while piece := output.read(2**16):
                    if re.search(awaited, shown := shown + piece):
                        return time.perf_counter() - began
            except OSError:  # how Linux says that the terminal has closed
                pass
            finally:
                process.kill()
    sys.exit(f"uzaleat {' '.join(arguments)} ended early:\n{shown.decode(errors='replace')}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(rounds=9)
    options = parser.parse_args()
    text, model = data_file("text/tinyshakespeare.txt"), model_file("SmolLM2-135M", "INT8")
    generating = ["generate", f"--model={model}", "--prompt=The capital of France is", "--temperature=0"]
    rows = {
        "First training step, tokens cached": (rb"step \d", ["train", f"--data={text}"]),
        "First token of an INT8 SmolLM2-135M": (rb"Paris", generating),
    }
    environment = install()
    print_method(options)
    print_heading("From the command to", "Seconds")
    for name, (awaited, arguments) in rows.items():
        arguments.append(f"--threads={options.threads}")
        _, *seconds = (seconds_until(awaited, arguments, environment) for _ in range(options.rounds + 1))
        print_row([name, f"{statistics.median(seconds):.2f}"])


if __name__ == "__main__":
    main()
