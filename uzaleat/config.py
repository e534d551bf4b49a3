"""Every choice of a training run, decided. `training.plan` makes it, and all that follows only reads it."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from uzaleat.components import Component
from uzaleat.options import Setting, TrainOptions, duration_text, flag, seconds_of
from uzaleat.packs import HOST

Origin = Literal["user", "model", "data", "default", "memory"]

STEADY_SHARE = 0.4  # of a run under `wsd`, at the full rate
OPEN_STEADY_SHARE = 0.75  # of an open-ended run, under any schedule
# The rate after the warm-up, as a share of its highest, from the shares of the run that are done and that warmed up.
DECAYS: dict[str, Callable[[float, float], float]] = {
    "constant": lambda done, warm: 1,
    "linear": lambda done, warm: (1 - done) / (1 - warm),
    "cosine": lambda done, warm: (1 + math.cos(math.pi * (done - warm) / (1 - warm))) / 2,
    "wsd": lambda done, warm: (1 - done) / (1 - STEADY_SHARE),
}

# Each is both a field and an option, in the order in which a command shows them.
HUB_PREFIX, OLLAMA_PREFIX = "hf://", "ollama:"
KEYS = "text_key", "input_key", "output_key", "prompt_format", "answer_format", "speaker"  # which choose columns
DATA = "data", *KEYS, "encoding", "strict", "system", "template", "template_set", "holdout", "tokenizer"
LORA = "lora_alpha", "lora_targets", "lora_dropout"
PATHS = "template", "holdout", "tokenizer", "continue_from", "plugin", "model_so", "from_", "adapter"
# What each command says for itself. It decides no weight, and is not stored.
UNSTORED = "model", "threads", "sample_every", "max_tokens", "temperature", "top_p", "save_every", "log", "callbacks"
# The same model and data lead to the same default again, so a command shows these only if the user gave them.
QUIET = "shuffle_buffer", "schedule", "warmup", "clip", "optimizer"


class Length(Struct, frozen=True, forbid_unknown_fields=True):
    unit: Literal["steps", "epochs", "time"]
    amount: Annotated[float, Meta(gt=0, le=2**53)]

    @classmethod
    def asked_by(cls, options: TrainOptions) -> "Length | None":
        if options.time is not None:
            return cls("time", seconds_of(options.time, "time"))
        return (
            cls("epochs", options.epochs) if options.epochs else cls("steps", options.steps) if options.steps else None
        )

    @property
    def option(self) -> dict[str, Any]:
        amount = int(self.amount) if self.unit == "steps" else self.amount
        return {self.unit: duration_text(amount) if self.unit == "time" else amount}

    def __str__(self) -> str:
        return " ".join(flags_of(self.option))


class TrainConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A field that has an option's name has its meaning. docs/model-file.md explains the others."""

    data: tuple[str, ...] = ()
    text_key: str | None = None
    input_key: str | None = None
    output_key: str | None = None
    prompt_format: str | None = None
    answer_format: str | None = None
    speaker: str | None = None
    encoding: str | None = None
    strict: bool = False
    system: str | None = None
    template: str | None = None
    template_set: tuple[str, ...] = ()
    readers: tuple[Component, ...] = ()  # of packs
    holdout: str | None = None
    tokenizer: str | None = None
    shuffle_buffer: int = 10_000

    continue_from: str | None = None
    from_: str | None = field(default=None, name="from")
    arch: str | None = None
    plugin: str | None = None
    model_so: str | None = None
    adapter: str | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float | None = None
    state_tuning: bool = False
    freeze: tuple[str, ...] = ()
    sizes: dict[str, int] = {}  # of a pretrained model, only those that differ from its base's
    context: int | None = None  # of a pretrained model's rows
    settings: dict[str, Setting] = {}  # the model's

    length: Length
    open_ended: bool = False  # it ends once the data is learned, and its length is only a limit
    batch: int
    replay: float | None = None  # None where it was not asked for, and is no default
    seed: int = 0
    lr: float
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "wsd"
    warmup: float = 0.0
    weight_decay: float = 0.0
    clip: float = 1.0
    even_rates: bool = False
    optimizer: Component | None = None  # None for a plugin with a learning rule of its own
    objective: Component | None = None  # None for the usual one
    records: str | None = None  # the kind that the objective takes whole, such as pairs
    eval_every: int | None = None
    patience: int | None = None

    memory: str | None = None  # the --memory that leads to the next seven
    micro_batch: Annotated[int, Meta(ge=0, le=2**53)] = 0  # tokens; 0 for a plugin with no forward pass
    recomputes: bool = False
    optimizer_bits: Literal[8, 32] = 32
    frozen_bits: Literal[4, 8, 16, 32] = 32
    small_chunks: bool = False
    window_bytes: Annotated[int, Meta(ge=0, le=2**53)] = 0
    streamed_bytes: Annotated[int, Meta(ge=0, le=2**53)] = 0
    distinct_share: Annotated[float, Meta(ge=0.01, le=1)] = 1.0
    gpu: bool = False
    device: int | None = None
    gpu_memory: str | None = None
    precision: Literal["fp32", "half", "int8"] = "fp32"
    cluster: bool = False
    sync_every: int | None = None

    keep_samples: bool = False
    model: str | None = None
    threads: int | None = None
    sample_every: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    save_every: str | float = "5m"
    log: str | None = None
    callbacks: tuple[Component, ...] = ()

    origins: dict[str, Origin] = {}  # by option or setting; one that is absent is a default

    def changed(self, origin: Origin | None = None, /, **values: Any) -> "TrainConfig":
        return replace(self, **values).marked(origin, *values) if origin else replace(self, **values)

    def marked(self, origin: Origin, *names: str) -> "TrainConfig":
        return replace(self, origins=self.origins | dict.fromkeys(names, origin))

    @property
    def on_gpu(self) -> bool:
        return self.gpu or self.device is not None

    @property
    def rows(self) -> int:
        """That a step fills: its batch, and what is replayed beside that."""
        return math.ceil(self.batch / (1 - (self.replay or 0)))

    @property
    def samples_every(self) -> int | None:
        """With streamed weights there are none unless they are asked for, since each token reads all those again."""
        return self.sample_every or 0 if self.streamed_bytes else self.sample_every

    @property
    def has_own_loss(self) -> bool:
        """Whether its training loss is other than cross-entropy."""
        return bool(self.records or (self.objective and self.objective.pack != HOST))

    @property
    def components(self) -> list[Component]:
        return [one for one in (self.optimizer, self.objective, *self.callbacks) if one]

    def rate_at(self, step: int, done: float) -> float:
        """The learning rate of the step after `step`, with the share `done` of the run behind it."""
        if self.open_ended:  # until it winds down, its share is the clock's, which must decide no weight
            rising, warm = (step + 1) / max(self.warmup, 1), OPEN_STEADY_SHARE
            decay = DECAYS["linear" if self.schedule == "wsd" else self.schedule]
            return self.lr * max(0, min(rising, 1, decay(done, warm) if done > warm else 1))
        if self.warmup >= 1:  # steps, whose share of the run follows from the pace so far
            rising, warm = (step + 1) / self.warmup, done * self.warmup / max(step, 1)
        else:
            rising = done * (step + 1) / step / self.warmup if step and self.warmup else (0.01 if self.warmup else 1)
            warm = self.warmup
        falling = DECAYS[self.schedule](done, warm) if done > warm or self.schedule == "wsd" else 1
        return self.lr * max(0, min(rising, 1, falling))

    def options(self, every: bool = False) -> dict[str, Any]:
        """The keywords of `train` that make this run. Without `every`, only those that a command must show."""

        def is_shown(name: str) -> bool:
            is_hosts = name not in ("weight_decay", "clip") or (self.micro_batch and (self.optimizer or name != "clip"))
            return bool(is_hosts) and (every or self.origins.get(name) == "user" or name not in QUIET)

        def taken(*names: str) -> dict[str, Any]:
            return {name: getattr(self, name) for name in names if is_shown(name)}

        options = taken(*DATA, "shuffle_buffer", "continue_from", "keep_samples", "from_", "arch", "plugin", "model_so")
        options |= self.sizes | (taken("adapter", "lora", *LORA, "state_tuning", "context") if self.context else {})
        options |= taken("freeze")
        options["settings"] = self.settings | {
            f"{one.name}.{name}": value
            for one in self.components
            for name, value in one.settings.items()
            if every or self.origins.get(f"{one.name}.{name}") in ("user", "data")
        }
        options |= {kind: one and one.name for kind, one in taken("objective", "optimizer").items()}
        options |= taken("batch", "replay", "lr", "schedule", "warmup", "weight_decay", "clip", "seed")
        options |= {} if self.open_ended else self.length.option
        options |= taken("eval_every", "patience", "memory", "gpu", "device", "gpu_memory", "precision")
        options |= taken("cluster", "sync_every")
        options |= {"callback": [one.name for one in self.callbacks]} | (taken(*UNSTORED[:-1]) if every else {})
        return {
            name: value for name, value in options.items() if value is not False and value not in (None, [], (), {})
        }

    def without_unstored(self) -> "TrainConfig":
        usual = TrainConfig(length=self.length, batch=self.batch, lr=self.lr)
        unstored = (*UNSTORED, "callback", "write_config", *(one.name for one in self.callbacks))
        origins = {name: origin for name, origin in self.origins.items() if name.partition(".")[0] not in unstored}
        return replace(self, **{name: getattr(usual, name) for name in UNSTORED}, origins=origins)

    def private(self) -> "TrainConfig":
        """As a model file holds it. People send those to others, so it names no folder."""
        paths = {name: (private_origin if name == "from_" else file_name)(path) for name, path in self.paths().items()}
        if self.adapter and not os.path.lexists(self.adapter):
            paths["adapter"] = private_origin(self.adapter)
        return replace(self.without_unstored(), data=tuple(map(file_name, self.data)), **paths)

    def paths(self) -> dict[str, str]:
        return {name: path for name in PATHS if (path := getattr(self, name))}

    def packs(self) -> list[Component]:
        """What it needs to go on, that is not built in."""
        return [one for one in (self.optimizer, self.objective, *self.readers) if one and one.pack != HOST]


def file_name(path: str) -> str:
    """A data set on the hub has no folder to hide, so its name stays whole."""
    return path if path.startswith(HUB_PREFIX) else PurePath(path).name or "."


def private_origin(name: str) -> str:
    """A name on the hub or in Ollama stays whole."""
    path = Path(name)
    is_on_hub = (
        len(path.parts) == 2
        and name[0].isalnum()
        and path.suffix not in (".uleat", ".gguf")
        and not os.path.lexists(name)
    )
    return name if is_on_hub or name.startswith(OLLAMA_PREFIX) else file_name(name)


def flags_of(options: Mapping[str, Any]) -> list[str]:
    """The words of a command that gives these keywords."""
    words = []
    for name, value in options.items():
        if name == "settings":
            name, value = "set", [f"{key}={setting}" for key, setting in value.items()]
        for one in value if isinstance(value, list | tuple) else [value]:
            words += (
                [flag(name)] if one is True else [flag(name), f"{one:.12g}" if isinstance(one, float) else str(one)]
            )
    return words
