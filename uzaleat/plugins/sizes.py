"""The sizes that the host gives every model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from uzaleat.options import SizeOptions

GUTR_NAMES = {"hidden": "H", "layers": "L", "vocab": "V", "context": "ctx_len"}  # the others keep their names
INIT_NAMES = {"hidden": "hidden_size", "layers": "num_layers", "vocab": "vocab_size", "context": "context_size"}


@dataclass(frozen=True)
class Sizes:
    hidden: int = 768
    layers: int = 12
    vocab: int = 256 + 3 + 5000  # bytes, control tokens and merges
    context: int = 1024
    tt_rank: int = 64
    proj_rank: int = 64
    num_experts: int = 6
    window_size: int = 4096
    update_interval: int = 10_000

    def for_init(self) -> dict[str, int]:
        """As the arguments of model_init."""
        return {INIT_NAMES.get(name, name): size for name, size in vars(self).items() if name != "proj_rank"}


def fixed_sizes(options: SizeOptions, defaults: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that the user gave, or else the model."""
    chosen = {name: getattr(options, name) or defaults.get(name) for name in vars(Sizes())}
    return {name: size for name, size in chosen.items() if size}
