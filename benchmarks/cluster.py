"""Two ranks of one thread beside one; and, as root, what crosses a link between two network namespaces."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import UZALEAT, Figures, cpu_name, data_file, in_turns, json_from, print_heading, print_row
from benchmarks.training import SHAPES

MPIEXEC = Path(UZALEAT).with_name("mpiexec")
SPACES = [f"uzaleat-{os.getpid()}-{rank}" for rank in range(2)]
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp"}  # or MPICH would share memory


def train(flags: list[str], launchers: list[list[str]]) -> Any:
    """A rank behind each launcher."""
    with tempfile.TemporaryDirectory() as folder:
        files = [f"--data={data_file('text/tinyshakespeare.txt')}", f"--model={folder}/model.uleat"]
        command = [UZALEAT, "train", *files, "--threads=1", "--precision=fp32", "--sample-every=0", "--json", *flags]
        ranks = [word for launcher in launchers for word in (":", "-n", "1", *launcher, *command, "--cluster")]
        return json_from([MPIEXEC, *ranks[1:]] if launchers else command)


def small_shape(ranks: int, steps: int) -> Figures:
    shape = SHAPES["small"]._asdict()
    flags = [f"--set=heads={shape.pop('heads')}", *(f"--{name}={size}" for name, size in shape.items())]
    result = train([*flags, "--arch=gpt2", f"--steps={steps}"], [[]] * ranks * (ranks > 1))
    return {name: result[name] for name in ("tokens_per_s", "loss")}


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def linked_namespaces() -> Iterator[None]:
    try:
        for space in SPACES:
            ip("netns", "add", space)
        one_end, other_end = (("name", "link", "netns", space) for space in SPACES)
        ip("link", "add", *one_end, "type", "veth", "peer", *other_end)
        for number, space in enumerate(SPACES, 1):
            ip("-n", space, "address", "add", f"192.0.2.{number}/24", "dev", "link")
            for device in ("link", "lo"):
                ip("-n", space, "link", "set", "dev", device, "up")
        while not all("state UP" in ip("-n", space, "link", "show", "dev", "link") for space in SPACES):
            time.sleep(0.1)  # MPI passes over a device that is not yet up
        yield
    finally:
        for space in SPACES:
            ip("netns", "delete", space)


def print_link(steps: int) -> None:
    print_heading("`--sync-every`", "`bytes_sent`", "Counted on the link", "Held-out loss", "Tokens/s", "Parameters")
    os.environ.update(OVER_TCP)
    for interval in (1, 50):
        with linked_namespaces():
            flags = ["--hidden=96", "--layers=3", "--context=128", "--batch=8", f"--steps={steps}"]
            result = train([*flags, f"--sync-every={interval}"], [["ip", "netns", "exec", one] for one in SPACES])
            (link,) = json.loads(ip("-json", "-statistics", "-n", SPACES[0], "link", "show", "dev", "link"))
        counts = (f"{count:,}" for count in (interval, result["bytes_sent"], link["stats64"]["tx"]["bytes"]))
        print_row([*counts, f"{result['val_loss']:.4f}", f"{result['tokens_per_s']:,.0f}", f"{result['parameters']:,}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the first table; 0 for none")
    parser.add_argument("--steps", type=int, default=8, help="in each of those")
    parser.add_argument("--link-steps", type=int, default=1500, help="of the second table; 0 for none")
    options = parser.parse_args()
    print(f"\n{cpu_name()}, one thread for each rank.")
    if options.rounds:
        print_heading("Ranks, at the small shape", "Tokens/s", "Factor", "Loss")
        sides = in_turns([partial(small_shape, ranks, options.steps) for ranks in (1, 2)], options.rounds)
        for ranks, side in enumerate(sides, 1):
            speed = side["tokens_per_s"]
            print_row([str(ranks), f"{speed:,.0f}", f"{speed / sides[0]['tokens_per_s']:.2f}", f"{side['loss']:.6f}"])
    if options.link_steps and os.geteuid():
        print("\nOnly root can make network namespaces, so the link is not measured.")
    elif options.link_steps:
        print_link(options.link_steps)


if __name__ == "__main__":
    main()
