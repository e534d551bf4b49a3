"""The flags that would repeat a run."""

from uzaleat.backends.cpu import fastest_precision
from uzaleat.data import Source
from uzaleat.graph.plan import Backend
from uzaleat.options import ComputeOptions, DataOptions, TrainOptions, flag
from uzaleat.plugins.sizes import Sizes
from uzaleat.training.compute import is_gpu
from uzaleat.training.stored import StoredModel


def data_flags(source: Source, options: TrainOptions) -> list[str]:
    flags = [part for path in source.paths for part in ("--data", path)]
    for name in (*vars(DataOptions()), "holdout", "tokenizer", "shuffle_buffer"):
        if value := getattr(source, name, None) or getattr(options, name):
            flags += [flag(name)] if value is True else [flag(name), str(value)]
    return flags


def with_holdout(flags: list[str], path: str) -> list[str]:
    at = flags.index("--holdout") if "--holdout" in flags else len(flags)
    return [*flags[:at], "--holdout", path, *flags[at + 2 :]]


def model_flags(stored: StoredModel, vocab: int | None) -> list[str]:
    """`vocab` is what the tokenizer was asked for, which small data may not have filled."""
    sizes = vars(stored.sizes) | {"vocab": max(vocab or 0, stored.sizes.vocab)}
    usual = {name: size for name, size in vars(Sizes()).items() if name not in ("hidden", "layers", "vocab", "context")}
    flags = [part for name, size in sizes.items() if usual.get(name) != size for part in (flag(name), str(size))]
    settings = [part for name, value in stored.settings.items() for part in ("--set", f"{name}={value}")]
    return [*stored.source.flags, *flags, *settings]


def tuning_flags(stored: StoredModel, options: TrainOptions, context: int) -> list[str]:
    """For a pretrained model, whose sizes come with its weights."""
    start = ["--from", stored.origin or ""] * (options.from_ is not None and not stored.runs)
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
