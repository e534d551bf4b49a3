"""Time and memory of preparing dialogues under published chat templates: python -m benchmarks.templates 10 100"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.preparing import first_step, rows
from tests.tokenizer.published import FOLDER

RUN = """
import sys, uzaleat
uzaleat.Sequences(sys.argv[1], from_="HuggingFaceTB/SmolLM2-135M-Instruct", template=sys.argv[2])
"""
TEMPLATES = "smollm2", "qwen3", "gemma4"
EXCHANGES = 1, 4


def write_dialogues(path: Path, size: float, exchanges: int) -> None:
    pairs = itertools.chain.from_iterable(rows())
    with path.open("w") as file:
        while file.tell() < size:
            texts = (text for pair in itertools.islice(pairs, exchanges) for text in pair.values())
            turns = zip(itertools.cycle(["user", "assistant"]), texts)
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float, nargs="*", default=[10, 100], help="sizes of the files")
    print(f"| Data | {' | '.join(TEMPLATES)} |\n" + "|---" * (1 + len(TEMPLATES)) + "|")
    with tempfile.TemporaryDirectory() as name:
        data, cache = Path(name, "data.jsonl"), Path(name, "cache")
        for exchanges, megabytes in itertools.product(EXCHANGES, parser.parse_args().megabytes):
            write_dialogues(data, megabytes * 1e6, exchanges)
            costs = [first_step(data, cache, RUN, str(FOLDER / f"{template}.jinja")) for template in TEMPLATES]
            cells = [f"{cost.seconds:.1f} s, {cost.peak_bytes / 1e6:.0f} MB" for cost in costs]
            print(f"| {megabytes:g} MB, {2 * exchanges} turns each | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
