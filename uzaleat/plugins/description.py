"""What a plugin declares in model_describe, checked."""

import math
from dataclasses import dataclass, field
from typing import Any

from uzaleat.gutr.defaults import RULES
from uzaleat.options import Setting
from uzaleat.plugins.faults import PluginError
from uzaleat.plugins.hooks import Hooks


@dataclass(frozen=True)
class Description:
    settings: dict[str, Setting] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)


def describe(hooks: Hooks) -> Description:
    def mistake(what: str) -> PluginError:
        return PluginError(hooks.name, "in model_describe", what)

    declared = hooks.call("model_describe") or {}
    parts = vars(Description())
    if not isinstance(declared, dict) or not all(k in parts and isinstance(v, dict) for k, v in declared.items()):
        raise mistake(f'gave {declared!r:.80}, not {{"settings": {{...}}, "defaults": {{...}}}}')
    description = Description(**{part: dict(values) for part, values in declared.items()})
    for name, value in description.settings.items():
        if not isinstance(value, Setting):
            raise mistake(f"gave the setting {name} as {value!r:.40}, which is no number, truth or text")
    for name, number in description.defaults.items():
        if name not in RULES:
            raise mistake(f"gave a default for {name}; there are: {', '.join(RULES)}")
        if type(number) not in (int, float) or not math.isfinite(number) or not RULES[name].allows(number):
            raise mistake(f"gave the default {name} as {number!r:.40}, which must be {RULES[name].wording}")
    return description
