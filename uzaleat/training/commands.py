"""The commands that would repeat a run, or make it in another way."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from uzaleat.config import flags_of
from uzaleat.modelfile.run import Run
from uzaleat.modelfile.siblings import fresh_paths
from uzaleat.options import TrainOptions


def repeat_paths(model: Path) -> Iterator[Path]:
    return fresh_paths(model.with_name("repeat.uleat"))


def repeat_command(run: Run, model: Path) -> str:
    """`model` is a file that does not exist yet: one that did would be trained further."""
    launcher = ["mpiexec", "-n", str(run.ranks)] * (run.ranks > 1)
    return shlex.join([*launcher, "uzaleat", "train", *flags_of({"model": model} | run.repeatable.options())])


def repeat_commands(runs: Sequence[Run], model: Path) -> list[str]:
    """For stored runs, which know no folders. Each names a file of its own."""
    return [repeat_command(run, Path(path.name)) for run, path in zip(runs, repeat_paths(model), strict=False)]


def typed_command(options: TrainOptions, **changes: Any) -> str:
    """The user's own command, with some options changed."""
    named = [name for name in options.callback if isinstance(name, str)]
    given = replace(options, **changes, callback=named, write_config=None).given()
    return shlex.join(["uzaleat", "train", *flags_of({"data": options.data} | given)])
