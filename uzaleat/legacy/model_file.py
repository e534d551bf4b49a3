"""A model file of the C++ uzaLEAT, which is whatever its plugin wrote."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import CheckpointWriter, is_ours
from uzaleat.modelfile.container import MAX_TOKENIZER_BYTES
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.siblings import original_path
from uzaleat.monitor import Monitor
from uzaleat.options import LoadOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.system.files import keep
from uzaleat.tokenizer import Tokenizer

USUAL_TOKENIZER = Path("tokenizer.bin")


class ForeignHeader(Header):
    """It stays in its plugin's format, so it keeps no history and no place in the data."""

    def write(self, writer: CheckpointWriter, runtime: Runtime, keeps_earlier: bool) -> bool:
        """Whether the plugin wrote anything. It may put other files beside the one that it was asked for."""
        with writer.saving(), tempfile.TemporaryDirectory(dir=writer.drafts) as folder:
            draft = Path(folder, writer.path.name)
            runtime.plugin.call("model_save", path=str(draft))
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


def _tokenizer_of(runtime: Runtime, path: Path, options: LoadOptions) -> Tokenizer:
    if options.tokenizer is not None:
        return Tokenizer.from_file(options.tokenizer, bare=True)
    size = runtime.plugin.call("model_get_tokenizer_size") if "model_get_tokenizer_data" in runtime.plugin else 0
    if size and size > MAX_TOKENIZER_BYTES:
        raise UzaleatError(
            f"the plugin {runtime.source.name} says that its tokenizer has {size:,} bytes; that is too many"
        )
    if size:
        buffer = np.zeros(size, np.uint8)
        runtime.plugin.call("model_get_tokenizer_data", buffer=buffer, size=size)
        return Tokenizer.from_bytes(
            buffer.tobytes().rstrip(b"\0"), f"the tokenizer of {runtime.source.name}", bare=True
        )
    if not USUAL_TOKENIZER.exists():
        raise UzaleatError(
            f"{path} is no uzaLEAT model file, so it was taken for one that {runtime.source.name} wrote, and "
            f"those need their tokenizer; name it with --tokenizer, or put {USUAL_TOKENIZER} in this folder"
        )
    return Tokenizer.from_file(USUAL_TOKENIZER, bare=True)


def open_foreign(path: Path, options: LoadOptions, backend: Backend, monitor: Monitor) -> tuple[Header, Runtime]:
    runtime = open_runtime(PluginSource.chosen_by(options), backend, monitor.note, options.threads)
    if "model_load" not in runtime.plugin or runtime.plugin.is_forward_pass:
        raise UzaleatError(f"{path} is not a uzaLEAT model file; name another --model")
    monitor.note(f"{path} is no .uleat file, so it goes to model_load as a file of the plugin's own.")
    runtime.plugin.configure({}, options.settings)
    runtime.start_from_own_file(path, replace(Sizes(), **fixed_sizes(options, {})))
    tokenizer = _tokenizer_of(runtime, path, options)
    runtime.sizes = replace(runtime.sizes, vocab=max(options.vocab or 0, tokenizer.vocab_size))
    return ForeignHeader(
        runtime.source, runtime.sizes, runtime.plugin.settings, None, tokenizer, knows_turns=True
    ), runtime
