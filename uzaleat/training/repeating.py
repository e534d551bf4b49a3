"""The commands that would repeat a run, or make it in another way."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from uzaleat.backends.cpu import fastest_precision
from uzaleat.compute import is_gpu
from uzaleat.data import Source
from uzaleat.graph.plan import Backend
from uzaleat.modelfile.header import StoredModel
from uzaleat.modelfile.run import Run
from uzaleat.modelfile.siblings import fresh_paths
from uzaleat.options import ComputeOptions, DataOptions, TrainOptions, flag
from uzaleat.plugins.sizes import Sizes


def repeat_paths(model: Path) -> Iterator[Path]:
    return fresh_paths(model.with_name("repeat.uleat"))


def repeat_command(run: Run, model: Path) -> str:
    """`model` is a file that does not exist yet: one that did would be trained further."""
    launcher = ["mpiexec", "-n", str(run.ranks)] * (run.ranks > 1)
    return shlex.join([*launcher, "uzaleat", "train", "--model", str(model), *run.choices])


def repeat_commands(runs: Sequence[Run], model: Path) -> list[str]:
    """For stored runs, which know no folders. Each names a file of its own."""
    return [repeat_command(run, Path(path.name)) for run, path in zip(runs, repeat_paths(model), strict=False)]


def typed_command(source: Source, options: TrainOptions, **changes: Any) -> str:
    """The user's own command, with some options changed."""
    words, usual = [part for path in source.paths for part in ("--data", path)], vars(TrainOptions())
    for name, value in vars(replace(options, **changes)).items():
        if name == "settings":
            words += [part for pair in value.items() for part in ("--set", "{}={}".format(*pair))]
        elif value != usual[name]:
            words += [flag(name)] if value is True else [flag(name), str(value)]
    return shlex.join(["uzaleat", "train", *words])


def data_flags(source: Source, options: TrainOptions) -> list[str]:
    flags = [part for path in source.paths for part in ("--data", path)]
    for name in (*vars(DataOptions()), "holdout", "tokenizer", "shuffle_buffer", "continue_from", "keep_samples"):
        if value := getattr(source, name, None) or getattr(options, name):
            flags += [flag(name)] if value is True else [flag(name), str(value)]
    return flags


def with_flag(flags: list[str], name: str, values: Sequence[str]) -> list[str]:
    """With these values in place of the flag's earlier ones."""
    others = [word for before, word in pairwise(["", *flags]) if name not in (before, word)]
    at = flags.index(name) if name in flags else len(flags)
    return [*others[:at], *(part for value in values for part in (name, value)), *others[at:]]


def with_typed_paths(flags: list[str], source: Source, options: TrainOptions) -> list[str]:
    """A model file holds only the names of files, and the command that resumes its run knows where they are."""
    if earlier := dict(pairwise(flags)).get("--continue-from"):
        flags = with_flag(flags, "--continue-from", [str(options.model_path.parent / Path(earlier).name)])
    for name in ("holdout", "tokenizer", "plugin", "model_so", "from_", "continue_from"):
        if (path := getattr(options, name)) and flag(name) in flags:
            flags = with_flag(flags, flag(name), [str(path)])
    return with_flag(flags, "--data", source.paths)


def model_flags(stored: StoredModel, vocab: int | None) -> list[str]:
    """`vocab` is what the tokenizer was asked for, which small data may not have filled."""
    sizes = vars(stored.sizes) | {"vocab": max(vocab or 0, stored.sizes.vocab)}
    usual = {name: size for name, size in vars(Sizes()).items() if name not in ("hidden", "layers", "vocab", "context")}
    flags = [part for name, size in sizes.items() if usual.get(name) != size for part in (flag(name), str(size))]
    settings = [part for name, value in stored.settings.items() for part in ("--set", f"{name}={value}")]
    is_stored = stored.runs and stored.source.language == "gutr" and not stored.source.pack  # its file may be gone
    return [*stored.source.flags * (not is_stored), *flags, *settings]


def tuning_flags(stored: StoredModel, options: TrainOptions, context: int) -> list[str]:
    """For a pretrained model, whose sizes come with its weights."""
    start = ["--from", str(options.from_)] * (options.from_ is not None and options.start_path is None)
    code = stored.source.flags * (stored.source.language != "gutr" and not stored.source.pack)
    settings = [part for name, value in options.settings.items() for part in ("--set", f"{name}={value}")]
    lora = ["--lora", str(stored.adapter.rank)] if stored.adapter else []
    return [*start, *code, *lora, "--context", str(context), *settings]


def compute_flags(backend: Backend, options: ComputeOptions) -> list[str]:
    if not is_gpu(backend):
        return ["--precision", backend.precision] * ("half" in (backend.precision, fastest_precision()))
    device = ["--gpu"] if options.device is None else ["--device", str(options.device)]
    return [*device, "--precision", backend.precision]


def names_a_gpu(flags: list[str]) -> bool:
    return "--gpu" in flags or "--device" in flags
