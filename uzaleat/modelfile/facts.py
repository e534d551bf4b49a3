"""The facts in a model file's header, and the values that they can have. The file may be a stranger's."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, NotRequired, TypedDict

from uzaleat.engine.engine import MAX_LOSS_SCALE
from uzaleat.engine.lora import MAX_TOKENS, Adapter
from uzaleat.engine.quantization import Quantized
from uzaleat.errors import OptionError
from uzaleat.modelfile import typed, unexpected
from uzaleat.modelfile.run import Best, Run
from uzaleat.options import ModelOptions, Setting, TrainOptions
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

MAX_AMOUNT = 2**53


@dataclass(frozen=True)
class Facts:
    plugin: PluginSource
    sizes: Sizes
    settings: dict[str, Setting]
    parameters: int | None
    knows_turns: bool
    runs: list[Run]
    plugin_files: list[str] | None
    origin: str | None = None
    origin_digest: str | None = None
    packed: dict[str, Quantized] = field(default_factory=dict)
    adapter: Adapter | None = None
    has_scorer: bool = False
    identity: str = ""

    @classmethod
    def of(cls, header: Any) -> "Facts":
        """Raises a ValueError that names the first fact which no run could have written."""
        facts = _migrated(header) if isinstance(header, dict) and "best" in header else typed(cls, header, "facts")
        PluginSource.from_dict(header["plugin"])
        _check_as_flags("facts.sizes", ModelOptions, vars(facts.sizes))
        _check_amounts("facts", {"parameters": facts.parameters})
        _check_file_names(facts.plugin_files or [])
        for index, run in enumerate(facts.runs):
            _check_run(f"facts.runs[{index}]", run)
            _check_recipe(f"facts.runs[{index}].recipe", run, facts)
        _check_weights(facts)
        return replace(facts, identity=facts.identity or hashlib.sha256(json.dumps(header).encode()).hexdigest()[:32])


@dataclass(frozen=True)
class _BestOfFormat1:
    step: int  # counted over all runs
    loss: float
    held_out: str
    kept: bool


def _migrated(header: dict[str, Any]) -> Facts:
    """Format 1 had one `best` for all runs. It matters only to a run that will be resumed."""
    facts = typed(Facts, {name: fact for name, fact in header.items() if name != "best"}, "facts")
    if header["best"] is not None:
        best = typed(_BestOfFormat1, header["best"], "facts.best")
        if facts.runs and not (run := facts.runs[-1]).finished:
            step = max(0, best.step - sum(earlier.step for earlier in facts.runs[:-1]))
            figures = next((one for one in run.validations if one.get("step") == step), {})
            run.best = typed(Best, figures | {"step": step, "loss": best.loss}, "facts.best")
    return facts


class _Position(TypedDict):
    at: list[int]
    order: list[int]


class _Point(TypedDict):
    step: int
    tokens: int
    seconds: float
    loss: float
    tokens_per_s: float
    peak_mb: float


class _Validation(TypedDict):
    step: int
    loss: float
    bits_per_byte: float | None
    accuracy: NotRequired[float]
    judged_loss: NotRequired[float]


class _Sample(TypedDict):
    step: int
    prompt: str
    text: str


def _check_as_flags(where: str, options: type[ModelOptions], values: dict[str, Any]) -> None:
    try:
        options(**values)
    except OptionError as error:
        raise ValueError(f"in {where}, {error}") from error


def _check_amounts(where: str, values: dict[str, Any]) -> None:
    """A loss or a speed need only be finite."""
    for name, value in values.items():
        if type(value) not in (int, float):
            continue
        if not math.isfinite(value):
            raise unexpected(f"{where}.{name}", value, "a finite number")
        if (
            name not in ("loss", "first_loss", "judged_loss", "bits_per_byte", "tokens_per_s")
            and not 0 <= value <= MAX_AMOUNT
        ):
            raise unexpected(f"{where}.{name}", value, f"from 0 to {MAX_AMOUNT:,}")


def _check_file_names(names: list[str]) -> None:
    for name in names:
        path = PurePosixPath(name)
        if str(path) != name or not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
            raise unexpected("one of facts.plugin_files", name, "the name of a file within the plugin's own folder")
    if len(set(names)) < len(names):
        raise ValueError("facts.plugin_files names a file twice")


def _check_weights(facts: Facts) -> None:
    for name, packed in facts.packed.items():
        if not (0 < packed.rows < 2**31 and 0 < packed.columns < 2**31):
            raise unexpected(f"facts.packed.{name:.40}", [packed.rows, packed.columns], "the shape of a matrix")
    if adapter := facts.adapter:
        _check_as_flags("facts.adapter", TrainOptions, {"lora": adapter.rank})
        if len(adapter.tokens) > MAX_TOKENS or not all(0 <= token < facts.sizes.vocab for token in adapter.tokens):
            raise unexpected("facts.adapter.tokens", adapter.tokens, f"up to {MAX_TOKENS} of the model's tokens")


def _check_run(where: str, run: Run) -> None:
    _check_amounts(where, vars(run))
    if run.best:
        _check_amounts(f"{where}.best", vars(run.best))
    histories: dict[str, Any] = {"losses": _Point, "validations": _Validation, "samples": _Sample}
    for name, kind in histories.items():
        for index, entry in enumerate(getattr(run, name)):
            place = f"{where}.{name}[{index}]"
            _check_amounts(place, typed(kind, entry, place))
    if run.position is not None:
        at = typed(_Position, run.position, f"{where}.position")["at"]
        if len(at) != 4 or not all(0 <= count <= MAX_AMOUNT for count in at):
            raise unexpected(f"{where}.position.at", at, "four counts")
    if run.loss_scale is not None and not 1 <= run.loss_scale <= MAX_LOSS_SCALE:
        raise unexpected(f"{where}.loss_scale", run.loss_scale, f"from 1 to {MAX_LOSS_SCALE:,.0f}")
    if not run.ranks:
        raise unexpected(f"{where}.ranks", run.ranks, "1 or more")
    if run.updates > run.step:
        raise unexpected(f"{where}.updates", run.updates, "within its count of steps")
    if run.step and not (run.tokens and run.step_seconds >= 1e-9 and run.loss is not None):
        raise ValueError(f"{where} has taken steps, but has no tokens, time or loss")


def _check_recipe(where: str, run: Run, facts: Facts) -> None:
    recipe = run.recipe
    _check_amounts(where, vars(recipe))
    _check_amounts(f"{where}.length", vars(recipe.length))
    names = ("batch", "seed", "shuffle_buffer", "lr", "weight_decay", "precision", "memory", "context")
    _check_as_flags(where, TrainOptions, {name: getattr(recipe, name) for name in names})
    if not recipe.length.amount:
        raise unexpected(f"{where}.length.amount", recipe.length.amount, "above 0")
    for name in ("beta1", "beta2", "warmup"):
        if getattr(recipe, name) >= 1:
            raise unexpected(f"{where}.{name}", getattr(recipe, name), "below 1")
    if recipe.optimizer_bits not in (8, 32):
        raise unexpected(f"{where}.optimizer_bits", recipe.optimizer_bits, "8 or 32")
    if recipe.frozen_bits not in ((8, 16, 32) if facts.adapter else (32,)):
        raise unexpected(f"{where}.frozen_bits", recipe.frozen_bits, "32, or beside an adapter 16 or 8")
    if (context := recipe.context or facts.sizes.context) > facts.sizes.context:
        raise unexpected(f"{where}.context", context, "within the model's context")
    if facts.parameters is not None and recipe.micro_batch < context:
        raise unexpected(f"{where}.micro_batch", recipe.micro_batch, "a whole context or more")
