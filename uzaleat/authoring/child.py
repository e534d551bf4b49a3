"""The child process of `uzaleat check`. It logs each finding at once, since it may not survive."""

import difflib
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from uzaleat.authoring.command_trials import CommandTrials
from uzaleat.authoring.exporter_trials import ExporterTrials
from uzaleat.authoring.family_trials import FamilyTrials
from uzaleat.authoring.model_trials import Trials, open_gpu
from uzaleat.authoring.op_trials import OpTrials
from uzaleat.authoring.reader_trials import ReaderTrials
from uzaleat.authoring.training_trials import CallbackTrials, TrainingTrials
from uzaleat.authoring.trials import Bench, Log, TrialSet, run_trials
from uzaleat.options import CheckOptions, LoadOptions, SizeOptions, flag
from uzaleat.packs import Entry, installed
from uzaleat.plugins.source import language_of
from uzaleat.system.stdout import silenced


def _model_trials(bench: Bench, **chosen: str) -> TrialSet:
    return Trials(LoadOptions.of(vars(bench.options) | chosen), bench.log)


# In the order in which they are tried: a fault in an op explains one in a model, and that one in a family.
TRIALS: dict[str, Callable[[Entry, Bench], TrialSet]] = {
    "op": lambda entry, bench: OpTrials(entry, bench.options.threads, lambda: open_gpu(bench.options)),
    "model": lambda entry, bench: _model_trials(bench, arch=entry.full_name),
    "family": FamilyTrials,
    "optimizer": TrainingTrials,
    "objective": TrainingTrials,
    "callback": CallbackTrials,
    "reader": ReaderTrials,
    "exporter": ExporterTrials,
    "command": CommandTrials,
}


def _named(name: str) -> list[Entry]:
    """The entries of that name, and those of the pack of that name. A model brings its pack's ops."""
    entries = [entry for kind in TRIALS for entry in installed(kind)]
    named = [
        x for x in entries if name in (x.name, x.full_name) or canonicalize_name(name) == canonicalize_name(x.pack)
    ]
    packs = {entry.pack for entry in named if entry.kind == "model"}
    return [entry for entry in entries if entry in named or (entry.kind == "op" and entry.pack in packs)]


def _not_installed(name: str) -> str:
    near = difflib.get_close_matches(name, [known for x in installed() for known in (x.name, x.pack)], 1)
    advice = f"did you mean {near[0]}?" if near else "install its pack with pip; `uzaleat plugins` lists what there is"
    return f"nothing called {name!r} is installed; {advice}"


def _try_installed(name: str, options: CheckOptions, folder: Path, log: Log) -> None:
    entries = _named(name)
    if not entries:
        log(finding=["loading", False, _not_installed(name)])
    models = [entry for entry in entries if entry.kind == "model"]
    if entries and not models and (sizes := [one for one in options.given() if one in vars(SizeOptions())]):
        given = flag(sizes[0].replace("settings", "set"))
        log(finding=["loading", False, f"{given} is for a model, and {name} has none; leave it out"])
        return
    details: Log = log if len(models) == 1 else lambda **_: None  # a verdict has room for those of one model
    for index, entry in enumerate(entries):
        (scratch := folder / str(index)).mkdir()
        log(subject=str(entry))
        prefix = "" if entry.kind == "model" else f"{entry.kind} "
        with nullcontext() if [entry] == models else silenced():
            run_trials(TRIALS[entry.kind](entry, Bench(options, scratch, details)), log, prefix)


def main(target: str, given: dict[str, Any], log_file: Path) -> None:
    """The log's folder is removed by the parent, whatever happens here."""

    def log(**entry: object) -> None:
        with log_file.open("a") as file:
            print(json.dumps(entry), file=file)

    options = CheckOptions.of(given)
    if language_of(target) or Path(target).is_file():
        run_trials(_model_trials(Bench(options, log_file.parent, log), plugin=target), log)
    else:
        _try_installed(target, options, log_file.parent, log)
    log(running=None)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
