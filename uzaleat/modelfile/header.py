"""What a model file says of its model besides the tensors, and how a runtime starts from it and is saved to it."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace as replace_field
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from uzaleat.config import UNSTORED, file_name, private_origin
from uzaleat.data.store import MATCHES
from uzaleat.engine import Adapter, Additions, FirstState
from uzaleat.engine.classifier import Classifier
from uzaleat.engine.quantization import FORMS, Quantized
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.formats import Form
from uzaleat.graph.intervals import rounding_allowed
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import Checkpoint, CheckpointWriter, Content
from uzaleat.modelfile.base_model import BaseModel
from uzaleat.modelfile.container import MAX_TOKENIZER_BYTES
from uzaleat.modelfile.migration import migrated, migrated_tokenizer
from uzaleat.modelfile.run import Count, Run
from uzaleat.modelfile.weights import FileWeights, content_of
from uzaleat.monitor import Monitor
from uzaleat.options import DTYPES, MODEL_SAMPLING, LoadOptions, SamplingOptions, Setting, TemplateOptions, TrainOptions
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.pooling import Pooling
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.template_options import with_template_options
from uzaleat.tokenizer.tokenizer_json import parse_json

BEST = "best"  # the tensor that holds a whole model file, with the best weights so far
CARRIED = "carried."  # before the names of those tensors
PROBE_TEXT = "A cat, \u043a\u043e\u0442\n\t\U0010fffd 1"


def new_identity() -> str:
    return os.urandom(16).hex()


class Header(Struct, forbid_unknown_fields=True):
    """Each field but the tensors `tokenizer` and `carried` is one of the file's facts. A `name` is its key there."""

    source: PluginSource = field(name="plugin")
    sizes: Sizes
    settings: dict[str, Setting]
    parameters: Count | None
    tokenizer: Tokenizer
    knows_turns: bool = False  # it has learned from dialogues
    runs: list[Run] = []  # the last is the current one
    plugin_files: list[str] | None = None  # what a plugin with its own model_save wrote
    origin: str | None = None  # the trained model that it began as
    origin_digest: str | None = None  # of that model's files, if they were local
    quantized: dict[str, Quantized] = field(default_factory=dict, name="packed")  # the weights that are not in fp32
    adapter: Adapter | None = None
    base: BaseModel | None = None  # that its adapter is for; with none, the checkpoint that it was imported from
    first_state: FirstState = "zero"
    has_scorer: bool = False
    classifier: Classifier | None = None
    has_head: bool = True  # else it came with none, and its logits mean nothing until it has learned from text
    pooling: Pooling | None = None  # if it came with its own way to embed a text, or has learned to
    carried: dict[str, Any] = {}  # arrays that are no part of its forward pass: a pooler's, and Dense modules'
    system: str | None = None  # that its dialogues were given in training, and so its chats are
    identity: str = field(default_factory=new_identity)  # it stays through all the runs in one file
    dtype: str = "float32"  # of the checkpoint that it began as, and its exports
    sampling: dict[str, int | float] = {}  # its own defaults, by the options' names
    gguf_type: str | None = None  # of the GGUF file that it began as, such as Q4_K_M

    @classmethod
    def read(cls, file: Checkpoint) -> "Header":
        tokenizer = _read_tokenizer(file)
        names = [name for name in file.contents() if name.startswith(CARRIED)]
        carried = {name.removeprefix(CARRIED): file.tensor(name, "float32") for name in names}
        with _as_damage(file):
            header = msgspec.convert(_facts_of(file) | {"tokenizer": tokenizer, "carried": carried}, cls)
            header._check()
        for name in header.plugin_files or []:
            file.shape(f"plugin.{name}", "uint8")
        return header

    def _check(self) -> None:
        """What the annotations cannot say."""
        self.source.check_stored()
        TrainOptions.of(vars(self.sizes) | {"system": self.system})
        if self.dtype not in DTYPES.values():
            raise ValueError(f"{self.dtype!r:.60} is no dtype")
        if unknown := sorted(self.sampling.keys() - MODEL_SAMPLING):
            raise ValueError(f"{unknown[0]!r:.60} is no sampling default")
        SamplingOptions.of(self.sampling)
        if self.tokenizer.vocab_size > self.sizes.vocab:
            raise ValueError("its tokenizer has more tokens than its model")
        for name in (names := self.plugin_files or []):
            path = PurePosixPath(name)
            if str(path) != name or not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
                raise ValueError(f"{name!r:.60} is not the name of a file within the plugin's own folder")
        if len(set(names)) < len(names):
            raise ValueError("plugin_files names a file twice")
        if not all(0 < one.rows < 2**31 and 0 < one.columns < 2**31 for one in self.quantized.values()):
            raise ValueError("a quantized weight has not the shape of a matrix")
        if self.classifier and len(set(self.classifier.labels)) < len(self.classifier.labels):
            raise ValueError("its classifier has a label twice")
        if self.pooling:
            self.pooling.width(self.sizes.hidden, self.carried)
        if adapter := self.adapter:
            adapter.check(self.sizes.vocab)
        for run in self.runs:
            run.check_stored()
            config, run.config = run.config, run.config.without_unstored()
            if config.frozen_bits != 32 and not adapter and self.first_state == "zero":
                raise ValueError("a run has frozen weights, and there is no adapter")
            if (context := config.context or self.sizes.context) > self.sizes.context:
                raise ValueError("a run has a longer context than its model")
            if self.parameters is not None and config.micro_batch < context:
                raise ValueError("a run's micro_batch is less than its context")

    def facts(self) -> dict[str, Any]:
        """People send model files to others, so these hold no folder's name and no piece of the data."""
        source, origin = self.source, self.origin and private_origin(self.origin)
        source = replace_field(
            source, place=None, filename=source.filename if source.pack else file_name(source.filename)
        )
        private = replace(self, source=source, origin=origin, runs=[run.private() for run in self.runs], tokenizer=None)
        facts: dict[str, Any] = msgspec.to_builtins(replace(private, carried={}))
        del facts["tokenizer"], facts["carried"], facts["plugin"]["place"]
        for run in facts["runs"]:
            run["recipe"] = {name: value for name, value in run["recipe"].items() if name not in UNSTORED}
        return facts

    @property
    def additions(self) -> Additions:
        return Additions(self.adapter, self.has_scorer, self.first_state, self.classifier, self.pooling, self.carried)

    @property
    def is_for_embedding(self) -> bool:
        """Whether it has a pooling, and has not since been taught something else."""
        is_untaught = not (self.classifier or self.has_scorer or (self.runs and self.has_head))
        return bool(self.pooling) and (is_untaught or bool(self.runs and self.runs[-1].config.records == MATCHES))

    def longest_for(self, records: str | None) -> int:
        """The tokens that it reads of one sequence, in records of that kind."""
        cut = self.pooling and records == MATCHES and self.pooling.max_tokens
        return min(cut or self.sizes.context, self.sizes.context)

    @property
    def as_base(self) -> BaseModel:
        """Of a first adapter. It is still the checkpoint that it came from, unless a run has changed its weights."""
        is_as_it_came = all(run.config.state_tuning for run in self.runs)
        return self.base if self.base and is_as_it_came else BaseModel.of(self)

    @property
    def step(self) -> int:
        return sum(run.step for run in self.runs)

    @property
    def unfinished(self) -> Run | None:
        return self.runs[-1] if self.runs and not self.runs[-1].finished else None

    @property
    def frozen_bits(self) -> int:
        forms = {quantized.form for quantized in self.quantized.values()}
        return min((bits for bits, form in FORMS.items() if form in forms), default=32)

    @property
    def forms(self) -> dict[str, Form]:
        """Of each matrix in fewer bits, if they are a GGUF's or in its formats. Else `frozen_bits` tells them all."""
        forms = {name: quantized.form for name, quantized in self.quantized.items()}
        kept = set(forms.values()) - set(FORMS.values()) or (self.gguf_type and "int8" not in forms.values())
        return forms if kept else {}

    @property
    def weight_forms(self) -> str:
        """Those of its matrices in words, the commonest first."""
        sizes = Counter[str]()
        for one in self.quantized.values():
            sizes[one.form] += one.rows * one.columns
        return ", ".join(form for form, _ in sizes.most_common()) or "fp32"

    def use_template(self, options: TemplateOptions, monitor: Monitor) -> None:
        """Outside training, where the model can gain no token."""
        tokenizer = with_template_options(self.tokenizer, options, monitor)
        if tokenizer.vocab_size > self.tokenizer.vocab_size:
            raise UzaleatError("this model lacks the tokens of ChatML; `train --template chatml` teaches it them")
        self.tokenizer, self.knows_turns = tokenizer, self.knows_turns or options.template is not None

    def weights_in(self, file: Checkpoint) -> FileWeights:
        return FileWeights(file, self.quantized, self.adapter)

    def with_last_run(self, **changes: Any) -> "Header":
        return replace(self, runs=[*self.runs[:-1], replace(self.runs[-1], **changes)])

    def forked(self) -> "Header":
        """Another model, which has been this one until now."""
        return replace(self, identity=f"{self._own_name}/{new_identity()}")

    def is_or_was(self, other: "Header") -> bool:
        return other._own_name in self.identity.split("/")

    @property
    def _own_name(self) -> str:
        return self.identity.rpartition("/")[2]

    def with_weights_of(self, file: Checkpoint) -> "Header":
        """An earlier state of this model, with all its history."""
        return replace(Header.read(file), runs=self.runs, identity=self.identity)

    def chosen(self, file: Checkpoint, monitor: Monitor) -> tuple["Header", Checkpoint]:
        """The weights to use. A run that was stopped after its loss had turned holds its best beside its last."""
        if not (self.runs and (best := self.runs[-1].chosen) and BEST in file):
            return self, file
        monitor.note(f"Using the best weights in {file.path}, from step {best.step:,} of {self.runs[-1].step:,}.")
        return self.with_weights_of(inner := file.nested(BEST)), inner

    def begin(self, options: LoadOptions, backend: Backend, monitor: Monitor, path: Path) -> Runtime:
        """The model, running, with no weights yet. `path` is for messages."""
        source = self.source.found(options, path)
        if (source.name, source.version) != (self.source.name, self.source.version):
            monitor.warning(f"{path} was made with {_title(self.source)}, and now runs on {_title(source)}")
        elif self.source.digest not in (None, source.digest):
            monitor.warning(
                f"the code of {source.name} has changed since {path} was saved, and may not suit its weights"
            )
        if self.settings.get("fits_fp16") is False:
            backend.avoid_fp16()
        runtime = open_runtime(source, backend, monitor.note, options.threads)
        seed = self.runs[-1].config.seed if self.runs else 0
        with rounding_allowed():
            runtime.start(self.sizes, self.settings, seed, self.additions, self.step)
        check_settings(source.name, self.settings, runtime.plugin.settings)
        self.source = source
        return runtime

    def start(
        self, file: Checkpoint, options: LoadOptions, backend: Backend, monitor: Monitor, weights: bool = True
    ) -> Runtime:
        """The model of this file, running. Without `weights`, those of its engine are left for the caller to load."""
        runtime = self.begin(options, backend, monitor, file.path)
        source = self.source
        if runtime.parameters != self.parameters:
            now, then = (f"{count:,}" if count else "no" for count in (runtime.parameters, self.parameters))
            if source.gutr and not source.imported_models:
                raise file.damaged(f"its source declares {now} parameters, not {then}")
            raise UzaleatError(
                f"{source.name} declares {now} parameters, and {file.path} holds {then}; has it changed?"
            )
        if weights and isinstance(runtime, EngineRuntime):
            runtime.engine.keep_forms(self.forms)
            runtime.engine.frozen_bits = self.frozen_bits
            self.weights_in(file).load(runtime.engine, maps=True)
        if self.plugin_files:
            try:
                runtime.plugin.load_files(self.plugin_files, lambda name: file.pieces(f"plugin.{name}", "uint8"))
            except OSError as error:
                raise UzaleatError(f"cannot unpack {file.path} into the temporary folder: {error.strerror}") from error
        elif self.plugin_files is not None:
            monitor.warning(f"{file.path} holds no weights, since model_save wrote none; the model starts afresh")
        return runtime

    def draft(
        self,
        writer: CheckpointWriter,
        runtime: Runtime,
        name: str,
        others: Mapping[str, Content] | None = None,
        weights: Mapping[str, Content] | None = None,
    ) -> None:
        """Writes it to the file `name` among the writer's drafts.

        `others` are more tensors for that file, and `weights` stand in for those of a runtime that holds none.
        """
        with self.tensors(writer, runtime, weights) as tensors:
            writer.write_draft(name, self.facts(), {**(others or {}), **tensors})

    @contextlib.contextmanager
    def tensors(
        self, writer: CheckpointWriter, runtime: Runtime, weights: Mapping[str, Content] | None = None
    ) -> Iterator[dict[str, Content]]:
        """All those of its file. A finished run is never resumed, so its optimiser's state is left out."""
        tokenizer = np.frombuffer(self.tokenizer.stored, np.uint8)
        _check_tokenizer_size(writer.shown, len(tokenizer))
        tensors = dict(weights or {name: content_of(x) for name, x in runtime.buffers(bool(self.unfinished)).items()})
        tensors["tokenizer"], self.quantized = Content.of(tokenizer), runtime.quantized()
        tensors |= {CARRIED + name: Content.of(array) for name, array in self.carried.items()}
        saves_itself = "model_save" in runtime.plugin
        with writer.saving(), contextlib.ExitStack() as stack:
            files = stack.enter_context(runtime.plugin.saved_files(writer.drafts)) if saves_itself else {}
            self.plugin_files = list(files) if saves_itself else None
            yield tensors | {f"plugin.{name}": Content.of_file(file) for name, file in files.items()}


def take_base(runtime: Runtime, tensors: dict[str, Content]) -> dict[str, Content]:
    """Removes and returns those that a LoRA or a tuned state leaves as they are."""
    if not (isinstance(runtime, EngineRuntime) and (trace := runtime.engine.trace).additions.freezes):
        return {}
    frozen = {weight.name for weight in trace.own_weights} - {weight.name for weight in trace.learning_weights}
    holders = (holder for weight in trace.weights if weight.name in frozen for holder in trace.holders(weight))
    return {holder.name: tensors.pop(holder.name) for holder in holders}


def read_runs(file: Checkpoint) -> list[Run]:
    """Quicker than the whole header, whose tokenizer may be large."""
    with _as_damage(file):
        return msgspec.convert(_facts_of(file).get("runs"), list[Run])


def _facts_of(file: Checkpoint) -> dict[str, Any]:
    return msgspec.convert(file.facts if file.is_current else migrated(file.facts, file.version), dict[str, Any])


@contextlib.contextmanager
def _as_damage(file: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, msgspec.ValidationError, OptionError) as error:
        raise file.damaged(f"in its facts, {error!s:.300}") from error


def _check_tokenizer_size(path: Path, size: int) -> None:
    if size > MAX_TOKENIZER_BYTES:
        raise UzaleatError(f"the tokenizer of {path} has {size:,} bytes, and the limit is {MAX_TOKENIZER_BYTES:,}")


def _read_tokenizer(file: Checkpoint) -> Tokenizer:
    _check_tokenizer_size(file.path, math.prod(file.shape("tokenizer", "uint8")))
    stored = file.tensor("tokenizer", "uint8")
    try:
        fields = parse_json(stored.tobytes().decode())
        tokenizer = Tokenizer.from_dict(fields if file.version >= 4 else migrated_tokenizer(fields))
        tokenizer.decode(tokenizer.encode(PROBE_TEXT))  # some faults show only in use
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in the library is no Exception
        raise file.damaged(f"its tokenizer does not work ({error.__cause__ or error!s:.200})") from error
    return tokenizer


def _title(source: PluginSource) -> str:
    return f"{source.pack} {source.version}" if source.pack else source.name
