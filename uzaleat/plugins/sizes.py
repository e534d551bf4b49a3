"""The sizes that the host gives every model."""

from dataclasses import dataclass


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
