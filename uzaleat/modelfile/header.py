"""A trained model as its file holds it."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.engine import Adapter, Additions
from uzaleat.engine.quantization import FORMS, Quantized
from uzaleat.errors import UzaleatError
from uzaleat.graph.intervals import rounding_allowed
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import Checkpoint, CheckpointWriter, Content
from uzaleat.modelfile.container import MAX_TOKENIZER_BYTES
from uzaleat.modelfile.facts import Facts
from uzaleat.modelfile.privacy import private_origin, private_run, private_source
from uzaleat.modelfile.run import Run
from uzaleat.modelfile.weights import FileWeights, content_of
from uzaleat.monitor import Monitor
from uzaleat.options import LoadOptions, Setting
from uzaleat.plugins.runtime import LiveModel
from uzaleat.plugins.saved_state import load_files, saved_files
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.tokenizer_json import parse_json

BEST = "best"  # the tensor that holds a whole model file, with the best weights so far
PROBE_TEXT = "A cat, \u043a\u043e\u0442\n\t\U0010fffd 1"


def new_identity() -> str:
    return os.urandom(16).hex()


@dataclass
class StoredModel:
    """All but the tensors."""

    source: PluginSource
    sizes: Sizes
    settings: dict[str, Setting]
    parameters: int | None
    tokenizer: Tokenizer
    knows_turns: bool = False  # it has learned from dialogues
    runs: list[Run] = field(default_factory=list)  # the last is the current one
    plugin_files: list[str] | None = None  # what a plugin with its own model_save wrote
    origin: str | None = None  # the trained model that it began as
    origin_digest: str | None = None  # of that model's files, if they were local
    quantized: dict[str, Quantized] = field(default_factory=dict)  # the weights that are not in fp32
    adapter: Adapter | None = None
    has_scorer: bool = False
    identity: str = field(default_factory=new_identity)  # it stays through all the runs in one file

    @property
    def step(self) -> int:
        return sum(run.step for run in self.runs)

    @property
    def frozen_bits(self) -> int:
        forms = {quantized.form for quantized in self.quantized.values()}
        return min((bits for bits, form in FORMS.items() if form in forms), default=32)

    def weights_in(self, file: Checkpoint) -> FileWeights:
        return FileWeights(file, self.quantized, self.adapter)

    @classmethod
    def read(cls, file: Checkpoint) -> "StoredModel":
        try:
            facts = Facts.of(file.facts)
        except ValueError as error:
            raise file.damaged(str(error)) from error
        for name in facts.plugin_files or []:
            file.shape(f"plugin.{name}", "uint8")
        tokenizer = _read_tokenizer(file)
        if tokenizer.vocab_size > facts.sizes.vocab:
            raise file.damaged("its tokenizer has more tokens than its model")
        others = dict(vars(facts))
        return cls(others.pop("plugin"), tokenizer=tokenizer, quantized=others.pop("packed"), **others)

    def forked(self) -> "StoredModel":
        """Another model, which has been this one until now."""
        return replace(self, identity=f"{self._own_name}/{new_identity()}")

    def is_or_was(self, other: "StoredModel") -> bool:
        return other._own_name in self.identity.split("/")

    @property
    def _own_name(self) -> str:
        return self.identity.rpartition("/")[2]

    def with_weights_of(self, file: Checkpoint) -> "StoredModel":
        """An earlier state of this model, with all its history."""
        return replace(StoredModel.read(file), runs=self.runs, identity=self.identity)

    def chosen(self, file: Checkpoint, monitor: Monitor) -> tuple["StoredModel", Checkpoint]:
        """The weights to use. A run that was stopped after its loss had turned holds its best beside its last."""
        if not (self.runs and (best := self.runs[-1].chosen) and BEST in file):
            return self, file
        monitor.note(f"Using the best weights in {file.path}, from step {best.step:,} of {self.runs[-1].step:,}.")
        return self.with_weights_of(inner := file.nested(BEST)), inner

    def begin(self, options: LoadOptions, backend: Backend, monitor: Monitor, path: Path) -> LiveModel:
        """The model, running, with no weights yet. `path` is for messages."""
        source = self.source.found(options, path)
        if (source.name, source.version) != (self.source.name, self.source.version):
            monitor.warning(f"{path} was made with {_title(self.source)}, and now runs on {_title(source)}")
        elif self.source.digest not in (None, source.digest):
            monitor.warning(
                f"the code of {source.name} has changed since {path} was saved, and may not suit its weights"
            )
        model = LiveModel(source, backend, monitor.note, options.threads)
        seed = self.runs[-1].recipe.seed if self.runs else 0
        with rounding_allowed():
            model.start(self.sizes, self.settings, seed, Additions(self.adapter, self.has_scorer))
        model.resume_at(self.step)
        self.source = source
        return model

    def start(
        self, file: Checkpoint, options: LoadOptions, backend: Backend, monitor: Monitor, weights: bool = True
    ) -> LiveModel:
        """The model of this file, running. Without `weights`, those of its engine are left for the caller to load."""
        model = self.begin(options, backend, monitor, file.path)
        source = self.source
        if model.parameters != self.parameters:
            now, then = (f"{count:,}" if count else "no" for count in (model.parameters, self.parameters))
            if source.gutr and not source.imported_models:
                raise file.damaged(f"its source declares {now} parameters, not {then}")
            raise UzaleatError(
                f"{source.name} declares {now} parameters, and {file.path} holds {then}; has it changed?"
            )
        if model.engine and weights:
            model.engine.frozen_bits = self.frozen_bits
            self.weights_in(file).load(model.engine, maps=True)
        if self.plugin_files:
            try:
                load_files(model.hooks, self.plugin_files, lambda name: file.pieces(f"plugin.{name}", "uint8"))
            except OSError as error:
                raise UzaleatError(f"cannot unpack {file.path} into the temporary folder: {error.strerror}") from error
        elif self.plugin_files is not None:
            monitor.warning(f"{file.path} holds no weights, since model_save wrote none; the model starts afresh")
        return model

    def draft(
        self, writer: CheckpointWriter, model: LiveModel, name: str, others: Mapping[str, Content] | None = None
    ) -> None:
        """Writes it to the file `name` among the writer's drafts. `others` are more tensors for that file."""
        with self._tensors(writer, model) as tensors:
            writer.write_draft(name, self.facts(), {**(others or {}), **tensors})

    def size(self, writer: CheckpointWriter, model: LiveModel) -> int:
        """The bytes of its file. A plugin that saves itself must do so to tell."""
        with self._tensors(writer, model) as tensors:
            return len(writer.header(self.facts(), tensors)) + sum(content.size for content in tensors.values())

    def facts(self) -> dict[str, Any]:
        """People send model files to others, so these hold no folder's name and no piece of the data."""
        return {
            "plugin": private_source(self.source).to_dict(),
            "sizes": asdict(self.sizes),
            "settings": self.settings,
            "parameters": self.parameters,
            "knows_turns": self.knows_turns,
            "runs": [asdict(private_run(run)) for run in self.runs],
            "plugin_files": self.plugin_files,
            "origin": self.origin and private_origin(self.origin),
            "origin_digest": self.origin_digest,
            "packed": {name: asdict(quantized) for name, quantized in self.quantized.items()},
            "adapter": self.adapter and asdict(self.adapter),
            "has_scorer": self.has_scorer,
            "identity": self.identity,
        }

    @contextlib.contextmanager
    def _tensors(self, writer: CheckpointWriter, model: LiveModel) -> Iterator[dict[str, Content]]:
        tokenizer = np.frombuffer(json.dumps(self.tokenizer.to_dict()).encode(), np.uint8)
        _check_tokenizer_size(writer.shown, len(tokenizer))
        tensors = {**self._engine_tensors(model), "tokenizer": Content.of(tokenizer)}
        self.quantized = model.engine.trace.quantized if model.engine else {}
        saves_itself = "model_save" in model.hooks.own
        with writer.saving(), contextlib.ExitStack() as stack:
            files = stack.enter_context(saved_files(model.hooks, writer.drafts)) if saves_itself else {}
            self.plugin_files = list(files) if saves_itself else None
            yield tensors | {f"plugin.{name}": Content.of_file(file) for name, file in files.items()}

    def _engine_tensors(self, model: LiveModel) -> dict[str, Content]:
        """A finished run is never resumed, so its optimiser state, two thirds of the file, is left out."""
        if not model.engine:
            return {}
        resumes = self.runs and not self.runs[-1].finished
        buffers = model.engine.weights() | (model.engine.optimizer_state() if resumes else {})
        return {name: content_of(buffer) for name, buffer in buffers.items()}


def _check_tokenizer_size(path: Path, size: int) -> None:
    if size > MAX_TOKENIZER_BYTES:
        raise UzaleatError(f"the tokenizer of {path} has {size:,} bytes, and the limit is {MAX_TOKENIZER_BYTES:,}")


def _read_tokenizer(file: Checkpoint) -> Tokenizer:
    _check_tokenizer_size(file.path, math.prod(file.shape("tokenizer", "uint8")))
    stored = file.tensor("tokenizer", "uint8")
    try:
        tokenizer = Tokenizer.from_dict(parse_json(stored.tobytes().decode()))
        tokenizer.decode(tokenizer.encode(PROBE_TEXT))  # some faults show only in use
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in the library is no Exception
        raise file.damaged(f"its tokenizer does not work ({error.__cause__ or error!s:.200})") from error
    return tokenizer


def _title(source: PluginSource) -> str:
    return f"{source.pack} {source.version}" if source.pack else source.name
