"""Tells an author what is wrong with a plugin. It runs in a child process, so that a crash is a finding."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from uzaleat.options import CheckOptions, FilePath, plugin_path

MAX_SECONDS = 300
MAX_PRINTED_LINES, MAX_PRINTED_BYTES = 50, 2**16


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None: it could not be tried
    detail: str
    subject: str  # what was tried


@dataclass
class Verdict:
    ok: bool = True
    findings: list[Finding] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)  # those that the plugin has itself
    missing: dict[str, str] = field(default_factory=dict)  # extensions, with what each one costs
    weights: dict[str, list[int]] = field(default_factory=dict)
    printed: list[str] = field(default_factory=list)  # the first lines that the model wrote to standard output


def _run_trials(target: str, options: CheckOptions, log: Path, output: BinaryIO) -> str:
    """Gives how the child ended, for the case that it did not finish."""
    command = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        "uzaleat.authoring.child",
        target,
        json.dumps(vars(options) | {"settings": dict(options.settings)}, default=str),
        str(log),
    ]
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            timeout=MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the plugin {target} had not answered after {MAX_SECONDS} seconds"
    said = child.stderr.decode(errors="replace").strip().splitlines()[-3:]
    advice = ". Any earlier checkpoint is unharmed."
    return "\n".join(said).replace("error: ", "").replace(advice, "") or f"it ended with status {child.returncode}"


def check(target: FilePath | type, **options: Any) -> Verdict:
    """`target` names an installed pack or what one offers, or is a plugin's file, or a class that lies in one.

    The options are the sizes, `settings` and the compute flags.
    """
    verdict, running, subject = Verdict(), "loading", os.fspath(plugin_path(target))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        log = Path(folder, "log.jsonl")
        log.touch()
        ending = _run_trials(subject, CheckOptions.of(options), log, output)
        output.seek(0)
        verdict.printed = output.read(MAX_PRINTED_BYTES).decode(errors="replace").splitlines()[:MAX_PRINTED_LINES]
        for entry in map(json.loads, log.read_text().splitlines()):
            running, subject = entry.pop("running", running), entry.pop("subject", subject)
            if "finding" in entry:
                name, ok, detail = entry.pop("finding")
                verdict.findings.append(Finding(name, ok, detail, subject))
            vars(verdict).update(entry)
    if running:
        verdict.findings.append(Finding(running, False, ending, subject))
    verdict.ok = all(finding.ok is not False for finding in verdict.findings)
    return verdict
