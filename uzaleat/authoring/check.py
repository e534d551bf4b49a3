"""Tells an author what is wrong with a plugin. It runs in a child process, so that a crash is a finding."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uzaleat.options import ComputeOptions, FilePath

MAX_SECONDS = 300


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
    printed: list[str] = field(default_factory=list)  # a GUTR program's first lines


def _run_trials(target: str, options: ComputeOptions, log: Path) -> str:
    """Gives how the child ended, for the case that it did not finish."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "uzaleat.authoring.child",
        target,
        json.dumps(vars(options)),
        str(log),
    ]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the plugin {target} had not answered after {MAX_SECONDS} seconds"
    said = child.stderr.decode(errors="replace").strip().splitlines()[-3:]
    advice = ". Any earlier checkpoint is unharmed."
    return "\n".join(said).replace("error: ", "").replace(advice, "") or f"it ended with status {child.returncode}"


def check(target: FilePath, **options: Any) -> Verdict:
    """`target` names an installed pack or what one offers, or is a plugin's file. The options are the compute flags."""
    verdict, running, subject = Verdict(), "loading", str(target)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        log.touch()
        ending = _run_trials(str(target), ComputeOptions.of(options), log)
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
