"""What a model file and its report may say of the data and the machine: files' names, and samples only on request."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePath

from uzaleat.modelfile.run import Run
from uzaleat.plugins.source import PluginSource

PATH_FLAGS = ("--data", "--holdout", "--tokenizer", "--plugin", "--model-so", "--continue-from")
KEEP_SAMPLES = "--keep-samples"


def file_name(path: str) -> str:
    return PurePath(path).name or "."


def private_origin(name: str) -> str:
    """A name on the hub stays whole."""
    path = Path(name)
    is_on_hub = len(path.parts) == 2 and name[0].isalnum() and path.suffix != ".uleat" and not path.is_dir()
    return name if is_on_hub else file_name(name)


def private_source(source: PluginSource) -> PluginSource:
    return source if source.pack else replace(source, filename=file_name(source.filename))


def private_run(run: Run) -> Run:
    """A sample's prompt is a piece of the data, and what the model wrote after it may be one too."""
    shorten = dict.fromkeys(PATH_FLAGS, file_name) | {"--from": private_origin}
    flags = [shorten.get(before, str)(word) for before, word in pairwise(["", *run.flags])]
    return replace(run, flags=flags, samples=run.samples if KEEP_SAMPLES in flags else [])
