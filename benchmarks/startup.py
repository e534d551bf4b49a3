"""Seconds from the command to the end of the first training step, and to the first token of an INT8 SmolLM2.

The clock runs outside the process, and stops at what a terminal shows. The checkout is installed from a wheel, since an
editable install looks for changed kernels at each start. An untimed round first fills the caches.
"""

import argparse
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.training import cpu_name, print_row
from uzaleat.backends.cpu import usable_cores

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "build/bench"
SITE = KEPT / "site"
REPOSITORY, INT8_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", KEPT / "smollm2-int8.uleat"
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=os.environ.get("UZALEAT_TEST_DATA"), help="has text/tinyshakespeare.txt")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not options.data or not (text := Path(options.data, "text/tinyshakespeare.txt").resolve()).is_file():
        parser.error("--data or UZALEAT_TEST_DATA must name a folder that has text/tinyshakespeare.txt")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    environment = install()
    if not INT8_MODEL.exists():
        importing = ["import", REPOSITORY, "--quantize=int8", f"--model={INT8_MODEL}"]
        subprocess.run([*UZALEAT, *importing], cwd=KEPT, env=environment, stdout=sys.stderr, check=True)
    generating = ["generate", f"--model={INT8_MODEL}", "--prompt=The capital of France is", "--temperature=0"]
    rows = {
        "First training step, tokens cached": (rb"step \d", ["train", f"--data={text}"]),
        "First token of an INT8 SmolLM2-135M": (rb"Paris", generating),
    }

    print(f"{cpu_name()}, {usable_cores()} threads. Medians of {options.rounds} rounds.\n")
    print_row(["From the command to", "Seconds"])
    print_row(["---", "---:"])
    for name, (awaited, arguments) in rows.items():
        _, *seconds = (seconds_until(awaited, arguments, environment) for _ in range(options.rounds + 1))
        print_row([name, f"{statistics.median(seconds):.2f}"])


if __name__ == "__main__":
    main()
