"""The op table. Importing this package fills `OPS` and `FUNCTIONS`."""

from uzaleat.graph.ops import (
    activations,
    attention,
    creation,
    dropout,
    elementwise,
    indexing,
    leaves,
    loss,
    matmul,
    norms,
    reductions,
    sequence,
    shift,
    updates,
    views,
    wkv7,
)

__all__ = [
    "activations",
    "attention",
    "creation",
    "dropout",
    "elementwise",
    "indexing",
    "leaves",
    "loss",
    "matmul",
    "norms",
    "reductions",
    "sequence",
    "shift",
    "updates",
    "views",
    "wkv7",
]
