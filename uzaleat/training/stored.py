"""A trained model as its file holds it."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise

import numpy as np

from uzaleat.checkpoint import Checkpoint, CheckpointWriter
from uzaleat.data import Tokenizer
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.options import ModelOptions, Setting, flag
from uzaleat.plugins import LiveModel, PluginSource, Sizes
from uzaleat.training.run import Run


@dataclass
class StoredModel:
    """All but the tensors."""

    source: PluginSource
    sizes: Sizes
    settings: dict[str, Setting]
    parameters: int
    tokenizer: Tokenizer
    knows_turns: bool = False  # it has learned from dialogues
    runs: list[Run] = field(default_factory=list)  # the last is the current one

    @property
    def step(self) -> int:
        return sum(run.step for run in self.runs)

    @classmethod
    def read(cls, file: Checkpoint) -> "StoredModel":
        facts = file.facts
        try:
            sizes = Sizes(**facts["sizes"])
            ModelOptions(**facts["sizes"])  # checks their ranges
            stored = cls(
                PluginSource(**facts["plugin"]),
                sizes,
                dict(facts["settings"]),
                int(facts["parameters"]),
                Tokenizer.from_dict(json.loads(file.tensor("tokenizer", "uint8").tobytes())),
                bool(facts["knows_turns"]),
                [Run.from_dict(run) for run in facts["runs"]],
            )
        except (KeyError, TypeError, ValueError, OptionError) as error:
            raise file.damaged(f"its header is not as expected ({error!r})") from error
        if stored.tokenizer.vocab_size > sizes.vocab:
            raise file.damaged("its tokenizer has more tokens than its model")
        return stored

    def start(self, file: Checkpoint, backend: Backend, output: Callable[[str], None]) -> LiveModel:
        """The model, running, with its weights."""
        model = LiveModel(self.source, output)
        model.start(self.sizes, self.settings, self.runs[-1].recipe.seed if self.runs else 0, backend)
        if model.engine.parameters != self.parameters:
            raise file.damaged(f"its source declares {model.engine.parameters:,} parameters, not {self.parameters:,}")
        load_tensors(file, model.engine.weights())
        return model

    def write(self, writer: CheckpointWriter, model: LiveModel) -> None:
        """A finished run is never resumed, so its optimiser state, two thirds of the file, is left out."""
        buffers = model.engine.weights() | ({} if self.runs[-1].finished else model.engine.optimizer_state())
        tensors = {name: buffer.read() for name, buffer in buffers.items()}
        if not all(np.isfinite(values.sum(dtype=np.float64)) for values in tensors.values()):
            raise UzaleatError("the weights are no longer finite numbers, so they were not saved; use a lower --lr")
        tensors["tokenizer"] = np.frombuffer(json.dumps(self.tokenizer.to_dict()).encode(), np.uint8)
        facts = {
            "plugin": asdict(self.source),
            "sizes": asdict(self.sizes),
            "settings": self.settings,
            "parameters": self.parameters,
            "knows_turns": self.knows_turns,
            "runs": [asdict(run) for run in self.runs],
        }
        writer.write(facts, tensors)

    def check_agrees(self, options: ModelOptions, file: Checkpoint) -> None:
        """Refuses options that describe another model."""

        def refuse(asked: str, stored: str) -> UzaleatError:
            return UzaleatError(f"{asked}, but {file.path} {stored}; to train another model, name a new --model")

        if options.arch and options.arch not in (self.source.name, f"{self.source.pack}:{self.source.name}"):
            raise refuse(f"--arch is {options.arch}", f"holds a {self.source.name}")
        if options.plugin and PluginSource.chosen_by(options).gutr.splitlines() != self.source.gutr.splitlines():
            raise refuse(f"--plugin is {options.plugin}", f"was made from another text ({self.source.filename})")
        for name, size in vars(self.sizes).items():
            asked = getattr(options, name)
            if asked not in (None, size) and not (name == "vocab" and asked > size and self._was_asked_for(asked)):
                raise refuse(f"{flag(name)} is {asked}", f"has {size}")
        for name, value in options.settings.items():
            if name not in self.settings:
                known = ", ".join(self.settings) or "none at all"
                raise UzaleatError(f"{self.source.name} has no setting {name!r}; it has {known}")
            if _plain(value) != _plain(self.settings[name]):
                raise refuse(f"--set gives {name}={value}", f"has {name}={self.settings[name]}")

    def _was_asked_for(self, vocab: int) -> bool:
        """Whether the first run had this --vocab, which its data was too small to fill."""
        flags = self.runs[0].flags if self.runs else []
        return ("--vocab", str(vocab)) in pairwise(flags)


def _plain(value: Setting) -> float | str:
    """A setting as it compares, whether it was typed or stored."""
    text = str(value).strip().lower()
    try:
        return float({"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}.get(text, text))
    except ValueError:
        return str(value)


def load_tensors(file: Checkpoint, buffers: dict[str, Buffer]) -> None:
    for name, buffer in buffers.items():
        buffer.write(file.tensor(name, "float32", buffer.shape))
