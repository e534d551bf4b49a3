"""What a user can ask for. Each field is a flag of the command line and a keyword of the Python API.

None leaves the choice to the host, or to the model file.
"""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, Self

from uzaleat.errors import OptionError

FilePath = str | os.PathLike[str]
Paths = FilePath | Sequence[FilePath]
Setting = bool | int | float | str

DEFAULT_MODEL, DEFAULT_REPORT = "model.uleat", "report.html"
MAX_SYSTEM_CHARS = 2**16  # it is repeated in every dialogue
SCHEDULES = "constant", "linear", "cosine", "wsd"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
CUTS = "top_k", "top_p", "min_p", "typical_p"
MODEL_SAMPLING = "temperature", *CUTS, "repetition_penalty"  # the options for which a model can have its own defaults
ALL_LINEAR = "all-linear"  # among --lora-targets
PLUGIN_MODULE = "uzaleat_plugin_"  # and a number: the name under which a plugin's file is run
NO_FILE = "FILE.py"  # stands for the file of a class that has none
_LARGEST = 2**31 - 1
_UNITS = {"h": 3600, "m": 60, "s": 1}
_SIZE_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def as_tuple(given: Any) -> tuple[Any, ...]:
    """From one value, or a list of them."""
    return tuple(given) if isinstance(given, Sequence) and not isinstance(given, str) else (given,)


class _Range(NamedTuple):
    kind: type
    least: float
    most: float
    above: bool = False  # the least itself is not allowed

    def checked(self, name: str, value: Any) -> float:
        """As a plain int or float: the model file's JSON cannot hold NumPy's."""
        number: float = value if issubclass(type(value), self.kind) and not isinstance(value, bool) else math.nan
        if self.least <= number <= self.most and not (self.above and number == self.least):
            return int(number) if self.kind is Integral else float(number)
        kind = "a whole number" if self.kind is Integral else "a number"
        low = f"above {self.least}" if self.above else f"of {self.least} or more"
        high = f", and at most {self.most:,}" if number > self.most else ""
        raise OptionError(f"{flag(name)} must be {kind} {low}{high}, not {value!r}")


def _whole(least: int = 1, most: int = _LARGEST, default: int | None = None) -> Any:
    return field(default=default, metadata={"range": _Range(Integral, least, most)})


def _real(most: float = _LARGEST, above: bool = False, least: float = 0) -> Any:
    return field(default=None, metadata={"range": _Range(Real, least, most, above)})


def seconds_of(duration: str | float, name: str) -> float:
    """From a number of seconds, or text such as 90s, 10m, 1.5h or 1h30m."""
    text = re.sub(r"(?<=[hms])(ours?|rs?|in(ute)?s?|ec(ond)?s?)|\s", "", str(duration).lower())
    parts = re.findall(r"(\d+\.?\d*|\.\d+)([hms]?)", text)
    seconds = sum(float(number) * _UNITS.get(unit, 1) for number, unit in parts)
    units_are_clear = len(parts) == 1 or all(unit for _, unit in parts)
    if "".join(map("".join, parts)) != text or not units_are_clear or not 0 < seconds < math.inf:
        raise OptionError(f"{flag(name)} must be a time such as 90s, 10m or 8h, not {duration!r}")
    return seconds


def duration_text(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds % size == 0), "s")
    return f"{seconds / _UNITS[unit]:.12g}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def bytes_of(size: str, name: str) -> int:
    """From text such as 300M, 1.5G or 2 GiB. A bare number could mean bytes or MiB, and is refused."""
    match = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+) ?([mgt])(i?b)?", str(size).strip().lower())
    if not match or not (count := int(float(match[1]) * _SIZE_UNITS[match[2]])):
        raise OptionError(f"{flag(name)} must be a size such as 300M or 2G, not {size!r}")
    return count


def quantization_named(name: str, choices: Sequence[str], where: str = "") -> str:
    """One of the `choices`, which may be given in any case."""
    if not (found := [one for one in choices if isinstance(name, str) and one.lower() == name.lower()]):
        listed = " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))
        raise OptionError(f"--quantize must be {listed}{where}, not {name!r:.60}")
    return name if name in found else found[0]


def dtype_named(name: str) -> str:
    if not isinstance(name, str) or (dtype := DTYPES.get(name, name)) not in DTYPES.values():
        raise OptionError(f"--dtype must be float32, bfloat16 or float16, not {name!r:.60}")
    return dtype


def _targets_in(given: Any) -> tuple[str, ...]:
    """A comma within braces belongs to a regular expression."""
    if not all(isinstance(text, str) for text in as_tuple(given)):
        raise OptionError(f"--lora-targets must be names such as q_proj,v_proj, not {given!r:.80}")
    targets = [target.strip() for text in as_tuple(given) for target in re.split(r",(?!\d*})", text)]
    for target in targets:
        try:
            re.compile(target or "(")
        except (re.error, OverflowError, RecursionError):
            raise OptionError(
                f"--lora-targets must be names such as q_proj,v_proj, or regular expressions, not {target!r:.80}"
            ) from None
    return tuple(dict.fromkeys(targets))


def size_text(size: int) -> str:
    if size >= 10 * 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MiB"


@dataclass(frozen=True)
class PluginClass:
    """A class that is given as `plugin`. As a path it is `FILE.py:CLASS`, by which a command names it."""

    cls: type

    def __post_init__(self) -> None:
        if self.cls.__module__.startswith(PLUGIN_MODULE):
            raise OptionError(
                f"this file is run for its class {self.cls.__name__}, and would use that class itself; "
                'put that part under `if __name__ == "__main__":`'
            )

    def __str__(self) -> str:
        file = getattr(sys.modules.get(self.cls.__module__), "__file__", None) or ""
        is_in_file = file.endswith(".py") and self.cls.__qualname__ == self.cls.__name__
        return f"{file if is_in_file else NO_FILE}:{self.cls.__name__}"

    __fspath__ = __str__


def plugin_path(given: FilePath | type) -> FilePath:
    if not isinstance(given, str | os.PathLike | type):
        raise OptionError(
            f"a plugin is a file or a class, of which the host makes its own instances; not {given!r:.80}"
        )
    return PluginClass(given) if isinstance(given, type) else given


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for option in dataclasses.fields(self):
            if "range" in option.metadata and (value := getattr(self, option.name)) is not None:
                object.__setattr__(self, option.name, option.metadata["range"].checked(option.name, value))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        names = [option.name for option in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise OptionError(f"there is no option {unknown[0]!r}; there are: {', '.join(names)}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        usual = vars(type(self)())
        return {name: value for name, value in vars(self).items() if value is not usual[name] and value != usual[name]}

    def _at_most_one(self, *names: str) -> None:
        if len(given := [flag(name) for name in names if getattr(self, name) is not None]) > 1:
            raise OptionError(f"{' and '.join(given)} exclude each other; give one")


@dataclass(frozen=True, kw_only=True)
class ComputeOptions(Options):
    threads: int | None = _whole(most=1024)
    gpu: bool = False
    device: int | None = _whole(least=0)
    gpu_memory: str | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_memory is not None:
            bytes_of(self.gpu_memory, "gpu_memory")
        if self.precision not in ("auto", "fp32", "half", "int8"):
            raise OptionError(f"--precision must be auto, fp32, half or int8, not {self.precision!r}")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    text_key: str | None = None
    input_key: str | None = None
    output_key: str | None = None
    prompt_format: str | None = None
    answer_format: str | None = None
    speaker: str | None = None
    encoding: str | None = None
    strict: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.system, str | None) or len(self.system or "") > MAX_SYSTEM_CHARS:
            raise OptionError(
                f"--system must be text of up to {MAX_SYSTEM_CHARS:,} characters, not {self.system!r:.60}"
            )


@dataclass(frozen=True, kw_only=True)
class SlotOptions(Options):
    slots: int | None = _whole(most=256)


@dataclass(frozen=True, kw_only=True)
class AnswerFileOptions(DataOptions, SlotOptions):
    resume: bool = False


@dataclass(frozen=True, kw_only=True)
class EvalOptions(DataOptions, SlotOptions):
    answers: bool = False
    limit: int | None = _whole()
    max_tokens: int | None = _whole(most=2**24)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.answers and (given := [name for name in ("limit", "max_tokens", "slots") if getattr(self, name)]):
            raise OptionError(f"{flag(given[0])} is for the answers that a model writes; add --answers")


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    template: FilePath | None = None
    template_set: Any = ()  # texts NAME=VALUE, or in Python a dict

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.template, str | os.PathLike | None):
            raise OptionError(f"--template must be the name of a file, or chatml, not {self.template!r:.60}")
        if isinstance(given := self.template_set, Mapping):
            given = [f"{name}={x if isinstance(x, str) else json.dumps(x, default=str)}" for name, x in given.items()]
        for pair in as_tuple(given):
            if not (isinstance(pair, str) and re.match(r"\s*[A-Za-z_]\w*\s*=", pair, re.ASCII)):
                raise OptionError(f"--template-set must be NAME=VALUE, as in enable_thinking=false, not {pair!r:.60}")
        object.__setattr__(self, "template_set", as_tuple(given))


@dataclass(frozen=True, kw_only=True)
class SequenceOptions(DataOptions, TemplateOptions):
    from_: FilePath | None = None
    context: int | None = _whole(most=2**20)


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    hidden: int | None = _whole(most=2**20)
    layers: int | None = _whole(most=2**12)
    context: int | None = _whole(most=2**20)
    vocab: int | None = _whole(most=2**24)
    tt_rank: int | None = _whole()
    proj_rank: int | None = _whole()
    num_experts: int | None = _whole()
    window_size: int | None = _whole()
    update_interval: int | None = _whole()
    settings: Mapping[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CheckOptions(SizeOptions, ComputeOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ModelOptions(SizeOptions):
    arch: str | None = None
    plugin: FilePath | None = None  # a class becomes a PluginClass
    model_so: FilePath | None = None
    batch: int | None = _whole(most=2**20)
    seed: int | None = _whole(least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_most_one("arch", "plugin", "model_so")
        if self.plugin is not None:
            object.__setattr__(self, "plugin", plugin_path(self.plugin))

    @property
    def names_code(self) -> bool:
        """Whether it says which model to run."""
        return (self.arch, self.plugin, self.model_so) != (None, None, None)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions, ComputeOptions, TemplateOptions):
    tokenizer: FilePath | None = None
    adapter: FilePath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise OptionError(f"--adapter must be one folder, file or name, not {self.adapter!r:.60}")


@dataclass(frozen=True, kw_only=True)
class PlannedOptions(ModelOptions, ComputeOptions):
    memory: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory is not None:
            bytes_of(self.memory, "memory")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LoadOptions, PlannedOptions, DataOptions):
    data: tuple[str, ...] = ()
    model: FilePath | None = None
    continue_from: FilePath | None = None
    from_: FilePath | None = None
    lora: int | None = _whole(most=1024)
    lora_alpha: float | None = _real(above=True)
    lora_targets: str | Sequence[str] = ()  # each may be several, with commas between them
    lora_dropout: float | None = _real(most=0.99)
    state_tuning: bool = False
    replay: float | None = _real(most=0.9)
    freeze: str | Sequence[str] = ()
    holdout: FilePath | None = None
    shuffle_buffer: int | None = _whole()
    epochs: float | None = _real(above=True)
    steps: int | None = _whole()
    time: str | float | None = None
    lr: float | None = _real(above=True)
    weight_decay: float | None = _real()
    schedule: str | None = None
    warmup: float | None = _real()
    clip: float | None = _real()
    optimizer: str | None = None
    objective: str | None = None
    callback: Any = ()  # names, or in Python instances too
    eval_every: int | None = _whole(least=0)
    patience: int | None = _whole()
    log: FilePath | None = None
    write_config: FilePath | None = None
    sample_every: int | None = _whole(least=0)
    keep_samples: bool = False
    max_tokens: int | None = _whole(least=0)  # this and the next two are for the samples
    temperature: float | None = _real()
    top_p: float | None = _real(most=1, above=True)
    save_every: str | float | None = None
    cluster: bool = False
    sync_every: int | None = _whole()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_most_one("epochs", "steps", "time")
        if self.lora and self.state_tuning:
            raise OptionError("--lora and --state-tuning want different rates; give one, and the other in a later run")
        object.__setattr__(self, "data", tuple(map(os.fspath, as_tuple(self.data))))
        object.__setattr__(self, "callback", as_tuple(self.callback))
        if not all(isinstance(pattern, str) and pattern for pattern in as_tuple(self.freeze)):
            raise OptionError(
                f"--freeze must be a pattern such as 'embed*', or a list of such, not {self.freeze!r:.80}"
            )
        object.__setattr__(self, "freeze", tuple(dict.fromkeys(as_tuple(self.freeze))))
        object.__setattr__(self, "lora_targets", _targets_in(self.lora_targets))
        outputs = [Path(path).resolve() for path in (self.model_path, self.log) if path is not None]
        if self.write_config is not None and Path(self.write_config).resolve() in outputs:
            raise OptionError("--write-config needs a file of its own, and names that of --model or --log")
        if self.schedule not in (None, *SCHEDULES):
            raise OptionError(f"--schedule must be one of {', '.join(SCHEDULES)}, not {self.schedule!r}")
        if self.warmup and self.warmup > 1 and not self.warmup.is_integer():
            raise OptionError(f"--warmup must be a number of steps, or a share of the run below 1, not {self.warmup:g}")
        if self.sync_every and not self.cluster:
            raise OptionError("--sync-every is for several machines; add --cluster, and start it with mpiexec")
        for name in ("time", "save_every"):
            if getattr(self, name) is not None:
                seconds_of(getattr(self, name), name)

    @property
    def freezing_flag(self) -> str | None:
        """The one under which the model's own weights stay as they are."""
        return next((flag(name) for name in ("lora", "state_tuning", "adapter") if getattr(self, name)), None)

    @property
    def model_path(self) -> Path:
        return Path(DEFAULT_MODEL if self.model is None else self.model)

    @property
    def start_path(self) -> Path | None:
        """The model file that the run goes on from, if there is one."""
        if self.model_path.exists() and self.model_path.stat().st_size:
            return self.model_path
        return None if self.continue_from is None else Path(self.continue_from)


@dataclass(frozen=True, kw_only=True)
class BenchOptions(PlannedOptions):
    seconds: float | None = _real(above=True)
    profile: bool = False
    shaders: bool = False
    from_: FilePath | None = None
    lora: int | None = _whole(most=1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shaders and (self.profile or self.seconds):
            raise OptionError("--shaders runs nothing, so leave out --profile and --seconds")
        if self.lora and self.from_ is None:
            raise OptionError("--lora adapts trained weights; name them with --from")
        if self.from_ is not None and self.names_code:
            raise OptionError("--from times that model as it is; leave out --arch, --plugin and --model-so")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = "127.0.0.1"
    port: int = _whole(least=0, most=2**16 - 1, default=8000)
    api_key: str | None = None
    slots: int | None = _whole(most=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.host, str) or not self.host.strip():
            raise OptionError(f"--host must be a name or an address, such as 0.0.0.0, not {self.host!r}")
        if self.api_key is not None and not (isinstance(self.api_key, str) and re.fullmatch("[!-~]+", self.api_key)):
            raise OptionError("--api-key must be ASCII letters, digits or signs, with no space, and not empty")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    max_tokens: int | None = _whole(least=0, most=2**24)
    temperature: float | None = _real()
    top_p: float | None = _real(most=1, above=True)
    top_k: int | None = _whole(least=0)
    min_p: float | None = _real(most=1)
    typical_p: float | None = _real(most=1, above=True)
    mirostat_tau: float | None = _real(most=32, above=True)
    mirostat_rate: float | None = _real(most=1, above=True)
    repetition_penalty: float | None = _real(least=0.01, most=100)
    presence_penalty: float | None = _real(least=-100, most=100)
    frequency_penalty: float | None = _real(least=-100, most=100)
    cfg_scale: float | None = _real(most=100)
    negative_prompt: str | None = None
    stop: str | Sequence[str] = ()
    seed: int | None = _whole(least=0, most=2**63 - 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        stops = self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise OptionError(f"--stop must be text that is not empty, or a list of such, not {self.stop!r:.80}")
        object.__setattr__(self, "stop", tuple(stops))
        if not isinstance(self.negative_prompt, str | None):
            raise OptionError(f"--negative-prompt must be text, not {self.negative_prompt!r:.80}")
        if self.negative_prompt is not None and self.cfg_scale is None:
            raise OptionError("--negative-prompt needs --cfg-scale, which says how hard to steer away from it; try 1.5")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingOptions":
        """A model's own values where none is given. Mirostat makes its own cut, in place of the model's."""
        is_steered = self.mirostat_tau or self.mirostat_rate
        names = [name for name in defaults if getattr(self, name) is None and not (is_steered and name in CUTS)]
        return dataclasses.replace(self, **{name: defaults[name] for name in names})
