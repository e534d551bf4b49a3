"""Whether a fine-tune works: how much of each task it learns, and how many of the base's general answers it keeps.

Flags that it does not know go to `uzaleat train`, so that other values can be tried against the defaults.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import uzaleat
from benchmarks.measuring import UZALEAT, cpu_name, print_heading, print_row, run_alone
from benchmarks.recipe_tasks import CHOSEN_ON, GENERAL, KEPT_BACK, Record

TASKS = CHOSEN_ON | KEPT_BACK
GENERAL_TOKENS, TASK_TOKENS = 32, 256


def write_records(path: Path, records: Sequence[Record]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def marks(model: uzaleat.Model, tests: Sequence[tuple[Record, str]], tokens: int, shows: bool) -> list[bool]:
    """Whether each greedy reply is right."""
    with tempfile.TemporaryDirectory() as scratch:
        prompts, out = write_records(Path(scratch, "in.jsonl"), [test for test, _ in tests]), Path(scratch, "out.jsonl")
        model.answer_file(prompts, out, temperature=0, max_tokens=tokens)
        dialogues = [json.loads(line)["messages"] for line in out.read_text("utf-8").splitlines()]
    right = []
    for (*_, prompt, reply), (_, pattern) in zip(dialogues, tests, strict=True):
        text = reply["content"].strip() + "".join(json.dumps(call["function"]) for call in reply.get("tool_calls", []))
        right.append(bool(re.search(pattern, text)))
        if shows and not right[-1]:
            print(f"    {prompt['content'][-60:]!r}: {text[:100]!r}")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--in-full", action="store_true", help="with no --lora 8")
    parser.add_argument("--wrong", action="store_true", help="print the wrong replies")
    options, flags = parser.parse_known_args()

    known = marks(uzaleat.load(options.base), GENERAL, GENERAL_TOKENS, False)
    known_tests = [test for test, is_right in zip(GENERAL, known, strict=True) if is_right]
    print(f"\n{cpu_name()}. {options.base} has {sum(known)} of {len(known)} general answers right. {' '.join(flags)}")
    print_heading("Task", "Records", "Steps", "Seconds", "Of those, the table", "Unseen right", "General kept")
    for name in options.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            task, path = TASKS[name](), Path(scratch, "tuned.uleat")
            data = write_records(Path(scratch, "data.jsonl"), task.records)
            given = [f"--from={options.base}", f"--data={data}", f"--model={path}", *task.flags]
            result, _ = run_alone([UZALEAT, "train", "--json", *given, *["--lora=8"] * (not options.in_full), *flags])
            model = uzaleat.load(path)
            right = marks(model, task.tests, TASK_TOKENS, options.wrong)
            kept = marks(model, known_tests, GENERAL_TOKENS, options.wrong)
        table = (result["comparison"] or {}).get("seconds", 0) / result["seconds"]
        counts = f"{len(task.records):,}", f"{result['steps']:,}", f"{result['seconds']:.0f}", f"{table:.0%}"
        print_row([name, *counts, *(f"{sum(some)} of {len(some)}" for some in (right, kept))])
        if options.wrong:
            print(f"    {result['verdict']}")


if __name__ == "__main__":
    main()
