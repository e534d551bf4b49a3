"""The child process of `uzaleat check`. It logs each finding at once, since it may not survive."""

import json
import sys
from pathlib import Path
from typing import Any

from uzaleat.authoring.model_trials import Trials, open_gpu
from uzaleat.authoring.op_trials import OpTrials
from uzaleat.authoring.trials import Log, run_trials
from uzaleat.options import ComputeOptions, LoadOptions
from uzaleat.packs import installed_models, installed_ops
from uzaleat.plugins.source import language_of


def _try_installed(name: str, compute: dict[str, Any], log: Log) -> None:
    """`name` is that of a model, an op or a pack of ops. A model brings its pack's ops."""
    options = ComputeOptions.of(compute)
    packs = [model.pack for model in installed_models() if name in (model.name, f"{model.pack}:{model.name}")]
    ops = [op for op in installed_ops() if name in (op.name, op.pack) or op.pack in packs]
    for op in ops:
        run_trials(OpTrials(op, options.threads, lambda: open_gpu(options)), log, "op ")
    if packs or not ops:
        run_trials(Trials(LoadOptions.of({**compute, "arch": name}), log), log)


def main(target: str, compute: dict[str, Any], log_file: Path) -> None:
    def log(**entry: object) -> None:
        with log_file.open("a") as file:
            print(json.dumps(entry), file=file)

    if language_of(target) or Path(target).is_file():
        run_trials(Trials(LoadOptions.of({**compute, "plugin": target}), log), log)
    else:
        _try_installed(target, compute, log)
    log(running=None)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
