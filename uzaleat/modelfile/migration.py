"""From the facts and tokenizers of earlier formats to today's. docs/model-file.md lists how they differ."""

import copy
import hashlib
import json
import re
from typing import Any

from uzaleat.tokenizer.chatml import CHATML

TEXT_ONLY_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SWITCHES = {"--strict", "--keep-samples", "--gpu", "--cluster"}
SIZES = {
    "hidden",
    "layers",
    "vocab",
    "context",
    "tt_rank",
    "proj_rank",
    "num_experts",
    "window_size",
    "update_interval",
}
COUNTS = {"shuffle_buffer", "lora", "device", "sync_every"}


def migrated(stored: Any, version: int) -> dict[str, Any]:
    """Raises a ValueError if they lack the shape of that format. The values are checked afterwards."""
    try:
        facts: dict[str, Any] = copy.deepcopy(stored)
        if version < 3:
            facts.setdefault("identity", hashlib.sha256(json.dumps(stored).encode()).hexdigest()[:32])
            _move_best(facts.pop("best", None), facts["runs"])
            for run in facts["runs"]:
                run["recipe"] = _config(run["recipe"], [*run.pop("flags"), *run.pop("compute", [])])
        if version < 4:
            for run in facts["runs"]:
                _move_freeze(run["recipe"])
                run["cuts_turns"] = False  # the order of its batches depends on that
    except (AttributeError, LookupError, TypeError, StopIteration, RecursionError) as error:
        raise ValueError(f"its runs are not as an earlier release wrote them ({error!r:.100})") from error
    return facts


def migrated_tokenizer(stored: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, ChatML's template knew no tools: the readers wrote them into the text, as it does now.

    And unless a tokenizer was imported, it encoded each message apart from the template's text.
    """
    template, ours = stored["chat_template"], CHATML
    if template.replace("｜", "|").endswith(TEXT_ONLY_CHATML):
        for renamed in re.findall("<｜im_[a-z]+｜>", template):
            ours = ours.replace(renamed.replace("｜", "|"), renamed)
        template = template[: -len(TEXT_ONLY_CHATML)] + ours
    return stored | {"chat_template": template, "apart": "special_tokens" not in stored}


def _move_best(best: Any, runs: list[dict[str, Any]]) -> None:
    """Format 1 had one `best` for all runs. It matters only to a run that will be resumed."""
    if best is not None and runs and not runs[-1]["finished"]:
        step = max(0, best["step"] - sum(earlier["step"] for earlier in runs[:-1]))
        figures: dict[str, Any] = next((one for one in runs[-1]["validations"] if one["step"] == step), {})
        runs[-1]["best"] = figures | {"step": step, "loss": best["loss"]}


def _move_freeze(recipe: dict[str, Any]) -> None:
    """Format 3 held each pattern as a key of `origins`."""
    origins = recipe["origins"]
    recipe["freeze"] = [key.removeprefix("freeze ") for key in origins if key.startswith("freeze ")]
    recipe["origins"] = {key.partition(" ")[0]: origin for key, origin in origins.items()}


def _config(recipe: dict[str, Any], flags: list[str]) -> dict[str, Any]:
    """Formats 1 and 2 held the choices of data, model and device as a command's words."""
    betas, falls = {name: recipe.pop(name) for name in ("beta1", "beta2")}, recipe.pop("falls")
    config: dict[str, Any] = recipe | {
        "schedule": "wsd" if falls else "constant",
        "data": [],
        "sizes": {},
        "settings": {},
        "origins": {},
    }
    if recipe["micro_batch"]:
        config["optimizer"] = {"kind": "optimizer", "name": "adamw", "settings": betas}
    for word in (words := iter(flags)):
        name, value = word.removeprefix("--").replace("-", "_"), True if word in SWITCHES else next(words)
        if name == "data":
            config["data"].append(value)
        elif name == "set":
            config["settings"].update([str(value).partition("=")[::2]])
        elif name in SIZES:
            config["sizes"][name] = int(value)
        elif name not in recipe:
            config[name] = int(value) if name in COUNTS else value
        config["origins"][name] = "user"
    return config
