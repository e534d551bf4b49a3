"""The sizes and rates that a model asks for in its `sect defaults { ... }`."""

from collections.abc import Callable
from typing import NamedTuple

from uzaleat.gutr.diagnostics import choices, error_at, quoted
from uzaleat.gutr.source import Place
from uzaleat.gutr.values import Record, describe, is_int, is_number


class _Rule(NamedTuple):
    wording: str
    allows: Callable[[float], bool]


_SIZE = _Rule("a whole number above 0", lambda number: is_int(number) and number > 0)
_DECAY = _Rule("at least 0 and below 1", lambda number: 0 <= number < 1)
_AMOUNT = _Rule("a number, 0 or more", lambda number: number >= 0)
RULES = {
    "hidden": _SIZE,
    "hidden_multiple": _SIZE,
    "layers": _SIZE,
    "context": _SIZE,
    "vocab": _SIZE,
    "tt_rank": _SIZE,
    "proj_rank": _SIZE,
    "num_experts": _SIZE,
    "window_size": _SIZE,
    "update_interval": _SIZE,
    "batch": _SIZE,
    "lr": _Rule("a number above 0", lambda number: number > 0),
    "beta1": _DECAY,
    "beta2": _DECAY,
    "weight_decay": _AMOUNT,
    "most_dropout": _DECAY,
    "warmup": _DECAY,
    "clip": _AMOUNT,
    "masked": _Rule("a share of the tokens, above 0 and below 1", lambda number: 0 < number < 1),
}


def read_defaults(record: Record, record_place: Place) -> dict[str, int | float]:
    defaults = {}
    for name, value in record.fields.items():
        place = record.places.get(name, record_place)
        if name not in RULES:
            raise error_at(place, f"there is no default called {quoted(name)}{choices(name, RULES)}")
        rule = RULES[name]
        if not is_number(value) or not rule.allows(value):
            raise error_at(place, f"the default `{name}` must be {rule.wording}, not {describe(value)}")
        defaults[name] = value
    return defaults
