"""`--config` and `--write-config`: the options of `train` as a TOML file, whose keys are the flags' names."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uzaleat.config import TrainConfig
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.options import Setting, TrainOptions, as_tuple, flag

MAX_BYTES = 2**20
# A flag overrules its own key, and any that it would contradict.
RIVALS = [
    ({"steps", "epochs", "time"},) * 2,
    ({"arch", "plugin", "model_so"},) * 2,
    ({"gpu", "device"}, {"gpu", "device", "gpu_memory", "precision"}),
    ({"text_key"}, {"input_key", "output_key", "prompt_format", "answer_format"}),
    ({"input_key", "prompt_format"}, {"input_key", "prompt_format", "text_key"}),
    ({"output_key", "answer_format"}, {"output_key", "answer_format", "text_key"}),
    ({"cluster"}, {"sync_every"}),
]
_FIELDS = {flag(field.name)[2:]: field for field in dataclasses.fields(TrainOptions) if field.name != "write_config"}
_FIELDS["set"] = _FIELDS.pop("settings")
_KNOWN_ELSEWHERE = {"learning-rate": "lr", "batch-size": "batch", "max-length": "context", "max-grad-norm": "clip"}
SYNTAX = (
    "A config is TOML: NAME = VALUE on each line, with true and false in lower case, text in quotes, "
    "and a path that has backslashes in single quotes"
)
HEADING = "# Each value here counts as your own. Delete one, and it is chosen again to suit the others."
_REMARKS = {
    "model": "the model's default",
    "data": "for this data",
    "memory": "to fit the memory",
    "default": "a default",
}


def train_options(given: Mapping[str, Any]) -> TrainOptions:
    """From the keywords of `train`, of which `config` names a file with more."""
    typed = {name: value for name, value in given.items() if value is not None and (name, value) != ("data", ())}
    if (path := typed.pop("config", None)) is None:
        return TrainOptions.of(typed)
    stored = _read(Path(path))
    overruled = {name for names, rivals in RIVALS if names & typed.keys() for name in rivals}
    replaced = {
        name.rpartition(":")[2]
        for kind in typed.keys() & {"optimizer", "objective", "callback"}
        for name in as_tuple(stored.get(kind, "adamw" if kind == "optimizer" else ()))
        if name not in as_tuple(typed[kind])
    }
    own = typed.get("settings", {})
    settings = {
        name: value
        for name, value in stored.get("settings", {}).items()
        if name.partition(".")[0] not in replaced and name not in own
    }
    kept = {name: value for name, value in stored.items() if name not in overruled}
    return TrainOptions.of(kept | typed | {"settings": settings | own})  # the later of two names for a setting wins


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        options = {}
        for key, value in tomllib.loads(text.decode("utf-8-sig")).items():
            if not (field := _FIELDS.get(key.replace("_", "-"))):
                raise ValueError(f"there is no option {key!r:.60}; {_advice_for(key, value)}")
            if field.name in options:
                raise ValueError(f"it gives {flag(field.name)[2:]} twice")
            options[field.name] = _checked(key, value, field)
        TrainOptions.of(options)
    except OSError as error:
        raise UzaleatError(f"cannot read --config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as that") from error
    except (ValueError, RecursionError, OptionError) as error:
        advice = f". {SYNTAX}" * (isinstance(error, tomllib.TOMLDecodeError) or "escape" in str(error))
        raise OptionError(f"{path}: {error}{advice}") from error
    return options


def _advice_for(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return "keys stand at the top of the file, and the only table is [set]"
    names = {name: name for name in _FIELDS} | _KNOWN_ELSEWHERE
    if near := difflib.get_close_matches(key.replace("_", "-"), names, 1):
        return f"did you mean {names[near[0]]}?"
    return "keys are the flags of train without their --, but for --dry-run, --json and those of config files"


def _checked(key: str, value: Any, field: dataclasses.Field[Any]) -> Any:
    """TrainOptions checks the numbers."""
    if field.name == "settings":
        if not isinstance(value, dict):
            raise ValueError("set must be a table: a line [set], and then a line NAME = VALUE for each setting")
        return dict(_flattened(value, ""))
    if field.type is bool and not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r:.60}")
    if field.type is not bool and "range" not in field.metadata and field.name not in ("time", "save_every"):
        texts = as_tuple(value) if field.default == () else [value]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{key} must be text in quotes, not {value!r:.60}")
        if field.name != "system" and any(re.search("[\0-\x1f]", text) for text in texts):
            raise ValueError(f"{key} is {value!r:.60}, with a control character from an escape")
    return value


def _flattened(table: dict[str, Any], prefix: str) -> list[tuple[str, Setting]]:
    """TOML reads `muon.momentum` as a table within a table."""
    settings = []
    for key, value in table.items():
        if isinstance(value, dict):
            settings += _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Setting):
            settings.append((prefix + key, value))
        else:
            raise ValueError(f"the setting {prefix}{key} must be a number, truth or text, not {value!r:.60}")
    return settings


def write_config(config: TrainConfig, path: Path) -> None:
    """With the origin of each value that the user did not give. It replaces no other text."""
    import tomli_w

    def line(key: str, name: str, value: Any) -> str:
        remark = _REMARKS.get(config.origins.get("length" if name == config.length.unit else name, "default"))
        return tomli_w.dumps({key: value}).rstrip() + (f"  # {remark}" if remark else "")

    settings = (options := config.options(every=True)).pop("settings", {})
    lines = [HEADING, *(line(flag(name)[2:], name, value) for name, value in options.items())]
    lines += ["", "[set]", *(line(name, name, value) for name, value in settings.items())]
    try:
        text = "\n".join([*lines, ""]).encode()
        if not (path.is_file() and path.stat().st_size == len(text) and path.read_bytes() == text):
            with path.open("xb") as file:
                file.write(text)
    except FileExistsError:
        raise UzaleatError(f"{path} exists already, and is left as it is; name a new --write-config") from None
    except (OSError, UnicodeEncodeError) as error:
        raise UzaleatError(f"cannot write {path}: {getattr(error, 'strerror', 'a path is not UTF-8')}") from error
