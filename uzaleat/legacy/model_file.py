"""A model file of the C++ uzaLEAT, which is whatever its plugin wrote."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import CheckpointWriter, is_ours
from uzaleat.modelfile.container import MAX_TOKENIZER_BYTES
from uzaleat.modelfile.header import StoredModel
from uzaleat.modelfile.siblings import keep, original_path
from uzaleat.monitor import Monitor
from uzaleat.options import LoadOptions
from uzaleat.plugins.runtime import LiveModel
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.tokenizer import Tokenizer

USUAL_TOKENIZER = Path("tokenizer.bin")


@dataclass
class ForeignModel(StoredModel):
    """It stays in its plugin's format, so it keeps no history and no place in the data."""

    def write(self, writer: CheckpointWriter, model: LiveModel, keeps_earlier: bool) -> bool:
        """Whether the plugin wrote anything. It may put other files beside the one that it was asked for."""
        with writer.saving(), tempfile.TemporaryDirectory(dir=writer.drafts) as folder:
            draft = Path(folder, writer.path.name)
            model.hooks.call("model_save", path=str(draft))
            writer.require_room()
            if not draft.is_file() or not draft.stat().st_size:
                return False
            for file in list(draft.parent.iterdir()):
                if (target := writer.path.with_name(file.name)).exists() and keeps_earlier:
                    keep(target, original_path(target))
                if file != draft:
                    file.replace(target)
            writer.install(draft)
        return True


def is_foreign(path: Path, options: LoadOptions) -> bool:
    return options.model_so is not None and path.is_file() and not is_ours(path)


def _tokenizer_of(model: LiveModel, path: Path, options: LoadOptions) -> Tokenizer:
    if options.tokenizer is not None:
        return Tokenizer.from_file(options.tokenizer, bare=True)
    size = model.hooks.call("model_get_tokenizer_size") if "model_get_tokenizer_data" in model.hooks else 0
    if size and size > MAX_TOKENIZER_BYTES:
        raise UzaleatError(
            f"the plugin {model.source.name} says that its tokenizer has {size:,} bytes; that is too many"
        )
    if size:
        buffer = np.zeros(size, np.uint8)
        model.hooks.call("model_get_tokenizer_data", buffer=buffer, size=size)
        return Tokenizer.from_bytes(buffer.tobytes().rstrip(b"\0"), f"the tokenizer of {model.source.name}", bare=True)
    if not USUAL_TOKENIZER.exists():
        raise UzaleatError(
            f"{path} is no uzaLEAT model file, so it was taken for one that {model.source.name} wrote, and those need "
            f"their tokenizer; name it with --tokenizer, or put {USUAL_TOKENIZER} in this folder"
        )
    return Tokenizer.from_file(USUAL_TOKENIZER, bare=True)


def open_foreign(path: Path, options: LoadOptions, backend: Backend, monitor: Monitor) -> tuple[StoredModel, LiveModel]:
    model = LiveModel(PluginSource.chosen_by(options), backend, monitor.note, options.threads)
    if "model_load" not in model.hooks.own:
        raise UzaleatError(f"{path} is not a uzaLEAT model file; name another --model")
    monitor.note(f"{path} is no .uleat file, so it goes to model_load as a file of the plugin's own.")
    model.configure({}, options.settings)
    model.start_from_own_file(path, replace(Sizes(), **fixed_sizes(options, {})))
    tokenizer = _tokenizer_of(model, path, options)
    model.sizes = replace(model.sizes, vocab=max(options.vocab or 0, tokenizer.vocab_size))
    return ForeignModel(model.source, model.sizes, model.settings, None, tokenizer, knows_turns=True), model
