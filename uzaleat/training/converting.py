"""Makes a model file from a trained model, and hands a model file's weights to other programs."""

from pathlib import Path
from typing import Any, Literal

from uzaleat.backends.cpu import CpuBackend
from uzaleat.checkpoint import Checkpoint, CheckpointWriter
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import DEFAULT_MODEL, FilePath, LoadOptions
from uzaleat.training.bases import open_base
from uzaleat.training.stored import StoredModel
from uzaleat.training.weights import fill


def _quantized(quantize: str | None) -> Literal["int8"] | None:
    if quantize not in (None, "int8"):
        raise OptionError(f"--quantize must be int8, not {quantize!r}")
    return "int8" if quantize else None


def import_model(
    source: FilePath,
    *,
    model: FilePath = DEFAULT_MODEL,
    quantize: str | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> None:
    """Writes the file `model`, from a Hugging Face name or folder, or from another model file, whose LoRA is merged.

    The options are `model_so` or `plugin`, for a model file whose code is not installed.
    """
    path, monitor, bits = Path(model), monitor or Monitor(), 8 if _quantized(quantize) else 32
    with CheckpointWriter(path) as writer:
        if path.exists() and path.stat().st_size:
            raise UzaleatError(f"{path} exists already, and is left as it is; name a new --model")
        base = open_base(source, monitor)
        with base.stored.begin(LoadOptions.of(options), CpuBackend(), monitor, Path(source)) as live:
            engine = live.require_engine("import")
            engine.frozen_bits = bits
            if quantize and not engine.trace.packed:
                monitor.warning("none of this model's matrices can be held in 8 bits, so it stays in fp32")
            fill(engine, base.read)
            base.stored.parameters, base.stored.settings = live.parameters, live.settings
            base.stored.write(writer, live, {})


def export_model(
    stored: StoredModel, file: Checkpoint, out: Path, format: str, quantize: str | None, monitor: Monitor
) -> None:
    from uzaleat.interop import Pretrained, export

    if format not in ("hf", "gguf"):
        raise OptionError(f"--format must be hf or gguf, not {format!r}")
    read = stored.weights_in(file).merged
    model = Pretrained(stored.source, stored.sizes, stored.settings, stored.tokenizer, stored.knows_turns, read)
    export(model, "hf" if format == "hf" else "gguf", out, _quantized(quantize), monitor)
    if stored.has_scorer:
        monitor.warning("the scorer that `choose` uses is left out, since other programs have no place for it")
