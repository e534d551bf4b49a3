"""How many tokens to run at once."""

import math

from uzaleat.engine.trace import Trace
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.views import is_view
from uzaleat.graph.plan import ITEM_BYTES, Limits
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import nodes_behind

MICRO_BATCH_TOKENS = 1024  # enough to fill a CPU's kernels; more only costs memory and cache
LANES = 8  # a recurrence reads its weights in every turn, so it wants several rows to spend them on
STACKED = 16  # activations that a fused loop may hold in one tensor
COPIES_OF_WEIGHTS = 4  # with their gradients and two moments
SHARE_OF_MEMORY = 0.7  # the rest is for the loss's chunk, scoring, decoding and the desktop


def suitable_tokens(trace: Trace, context: int, limits: Limits) -> int:
    """As many as the backend wants, as far as its memory goes. Fusion keeps fewer activations than are counted here."""
    logits, _ = trace.for_training()
    nodes = [n for n in nodes_behind([logits.node]) if not is_view(n)]
    sizes = [fixed_size(y.shape) * ITEM_BYTES for node in nodes for y in node.outputs if y.axis == TOKENS]
    sizes = sizes or [ITEM_BYTES]  # logits that are the same for every token
    weights = COPIES_OF_WEIGHTS * ITEM_BYTES * sum(math.prod(weight.shape) for weight in trace.weights)
    fitting = max(MICRO_BATCH_TOKENS, int(SHARE_OF_MEMORY * limits.memory_bytes - weights) // sum(sizes))
    wanted = max(MICRO_BATCH_TOKENS * limits.breadth, LANES * context * trace.has_scan)
    return min(wanted, fitting, limits.binding_bytes // (max(sizes) * (STACKED if trace.has_scan else 1)))
