"""Exporters: the interface that `hf`, `gguf` and packs implement, and the safe writing that they all share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np

from uzaleat.engine.quantization import LazyWeight
from uzaleat.engine.trace import Trace
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.intervals import rounding_allowed
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import InstalledFamily
from uzaleat.interop.options import Values
from uzaleat.interop.outputs import Format, writing_output
from uzaleat.interop.pretrained import Declared, Pretrained, declared_by
from uzaleat.modelfile.base_model import Described
from uzaleat.monitor import Monitor
from uzaleat.options import ModelOptions, Setting, quantization_named
from uzaleat.packs import HOST, Entry, installed, lookup
from uzaleat.tokenizer.template_options import with_values


class Export:
    """A model as an exporter sees it. Its weights are read one at a time, in fp32, with any LoRA merged."""

    def __init__(
        self, pretrained: Pretrained, stamp: str, quantize: str | None, dtype: str | None, monitor: Monitor
    ) -> None:
        self.pretrained, self.stamp, self.quantize, self.monitor = pretrained, stamp, quantize, monitor
        # The precision to write in. With fewer bits, a classifier's probabilities would no longer be its own.
        self.dtype = dtype or ("float32" if pretrained.classifier else pretrained.dtype)
        self.is_dtype_chosen = dtype is not None
        self.arch = pretrained.source.name
        self.sizes: dict[str, int] = asdict(pretrained.sizes)
        tokenizer = pretrained.tokenizer
        self.chat_template = with_values(tokenizer.chat_template, tokenizer.template_variables, as_defaults=True)
        self.stop_ids, self.first_states = tokenizer.stop_ids, pretrained.first_states
        self._done: set[str] = set()

    @cached_property
    def _declared(self) -> Declared:
        model, source = self.pretrained, self.pretrained.source
        if not source.place:  # it came from a model file
            source = source.found(ModelOptions(), Path("this model"))
        with rounding_allowed():
            return declared_by(source, model.sizes, model.settings, "export")

    @property
    def settings(self) -> dict[str, Setting]:
        return self._declared.settings

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight, by its name."""
        return self._declared.shapes

    @property
    def is_encoder(self) -> bool:
        return self._declared.is_encoder

    @property
    def trace(self) -> Trace:
        assert self._declared.trace
        return self._declared.trace

    def leave_out_head(self) -> None:
        """From `shapes` and `weights`: all that the hidden states do not need."""
        head = {weight.name for weight in self._declared.head}
        shapes = {name: shape for name, shape in self.shapes.items() if name not in head}
        self._declared = self._declared._replace(shapes=shapes)

    @property
    def tokenizer_json(self) -> str:
        return str(self.pretrained.tokenizer.to_dict()["tokenizer"])

    def read(self, name: str) -> Array:
        """One weight, which is read anew on each call."""
        return np.asarray(self.lazily(name), np.float32)

    def lazily(self, name: str) -> Array | LazyWeight:
        """For the built-in exporters: as `read`, but a matrix may be left to be read some rows at a time."""
        if name not in self.shapes:
            raise KeyError(f"the model has no weight {name!r}")
        self.monitor.preparing("Exporting", len(self._done) / len(self.shapes))
        self._done.add(name)
        return self.pretrained.lazy.get(name) or self.pretrained.read(name)

    def weights(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.read(name)) for name in self.shapes)

    def as_family(self, families: list[InstalledFamily], title: str) -> tuple[InstalledFamily, Values]:
        """For the built-in exporters: the model's family and its values. `shapes` are from then on the family's."""
        family, self._declared = family_of(self.pretrained, families, title)
        return family, self.sizes | self.settings


class Exporter(ABC):
    """Writes one format. Its entry point, in `uzaleat.exporters`, has the name that --format takes."""

    title = ""  # of its output, for messages, such as "a GGUF file"
    is_folder = False
    quantizations: tuple[str, ...] = ()  # the values of --quantize that it takes
    holds_states = False  # whether it writes `first_states`; if not, the user is warned
    holds_classifier = False  # whether it writes a classifier's head; if not, such a model is refused
    needs_lora = False  # whether it writes only a LoRA, so that `uzaleat check` must train one
    sample_arch = "llama"  # the model that `uzaleat check` exports

    @abstractmethod
    def write(self, model: Export, path: Path) -> None:
        """Writes the file `path`, or fills that folder. Raise a UzaleatError to refuse the model."""

    def read_weights(self, path: Path) -> Mapping[str, Array] | None:
        """For `uzaleat check`: the weights in an output, by the model's names. None if it cannot read them back."""
        return None


def export(
    model: Pretrained, format: str, out: Path, quantize: str | None, monitor: Monitor, dtype: str | None = None
) -> None:
    entry = _find(format)
    kind = entry.load_class(Exporter)
    with entry.blamed("as it was made"):
        exporter: Exporter = kind()
        takes, title = tuple(exporter.quantizations), exporter.title or f"an export in {entry.name}"
    if model.classifier and not exporter.holds_classifier:
        raise UzaleatError(f"this model is a classifier, and {title} would lack its head; use --format hf")
    if quantize is not None and not takes:
        raise OptionError(f"--format {format} cannot be quantized; leave out --quantize, or use --format gguf")
    quantize = None if quantize is None else quantization_named(quantize, takes, f" for --format {format}")
    is_ours = entry.pack == HOST
    stamped = entry.name if is_ours else re.sub(r"[^\w-]", "_", f"{entry.pack}-{entry.name}", flags=re.ASCII)
    with writing_output(out, Format(stamped, title, exporter.is_folder), [model.identity]) as draft:
        if exporter.is_folder:
            draft.path.mkdir()
        with nullcontext() if is_ours else entry.blamed("in write", passing=(UzaleatError, MemoryError)):
            exporter.write(Export(model, draft.stamp, quantize, dtype, monitor), draft.path)
        _check_written(entry, draft.path, exporter.is_folder)
    if model.first_states and not exporter.holds_states:
        monitor.warning(
            f"what --state-tuning learned is left out, since {title} has no place for it, so this export answers "
            "as the model did before; for RWKV-7, --format rwkv-state or ai00-state writes the state by itself"
        )
    if model.classifier:  # which writes no text
        return
    if model.knows_turns and (end := model.tokenizer.reply_end):
        monitor.note(f"Its replies end with {end!r}, so give other programs that as a stop string.")
    if not (model.has_head or is_ours):
        monitor.warning("this model came with no head, so the export's has never learned; use only its hidden states")
    if model.has_head and model.tokenizer.chat_template and not model.knows_turns and model.tokenizer.mask_id is None:
        advice = "; give llama.cpp the flag -no-cnv" * (stamped == "gguf")
        monitor.note(f"The model learned from plain text, so have it continue a prompt, and not chat{advice}.")


def _find(format: str) -> Entry:
    """Our own come first, so that no pack can take their names."""
    if entry := lookup("exporter", f"{HOST}:{format}") or lookup("exporter", format):
        return entry
    names = ", ".join(dict.fromkeys(entry.name for entry in installed("exporter")))
    raise OptionError(f"--format must be one of {names}, not {format!r}; a pack can add another")


def _check_written(entry: Entry, path: Path, is_folder: bool) -> None:
    """Only `path` is put in place, so anything beside it would be lost."""
    if strays := sorted(other.name for other in path.parent.iterdir() if other != path):
        raise entry.fault("in write", f"wrote {strays[0]} beside its path; several files need is_folder = True")
    if not (path.is_dir() and any(path.iterdir()) if is_folder else path.is_file()):
        raise entry.fault("in write", "left its folder empty" if is_folder else "wrote no file at its path")


def family_of(model: Described, families: list[InstalledFamily], title: str) -> tuple[InstalledFamily, Declared]:
    """A name proves nothing: the model must be the family's very text, or come from its pack and have its weights."""
    ours = model.source
    for family in sorted(families, key=lambda one: one.family.arch != ours.name):  # two may have the same text
        try:
            source = family.source()
        except UzaleatError:
            continue
        if ours.gutr and (ours.gutr, ours.imports) == (source.gutr, source.imports):
            return family, declared_by(source, model.sizes, model.settings)
        if (ours.pack, ours.name) == (source.pack, source.name):
            declared = declared_by(source, model.sizes, model.settings)
            if ours.gutr and declared_by(ours, model.sizes, model.settings).shapes != declared.shapes:
                raise UzaleatError(f"this {ours.name} has other weights than the installed one, and cannot be exported")
            return family, declared
    archs = sorted({one.family.arch for one in families})
    stem = Path(ours.name).stem
    what = f"this {stem}, which is not the built-in model of that name," if stem in archs else ours.name
    raise UzaleatError(f"{what} cannot be exported to {title}; that needs --arch {' or '.join(archs)}")
