"""Lazy tensors, the op table, and the way from a graph to a plan."""

from uzaleat.graph import ops
from uzaleat.graph.evaluator import Evaluator
from uzaleat.graph.forward import ForwardResult
from uzaleat.graph.loops import scan
from uzaleat.graph.origin import GraphError, Origin, traced_at
from uzaleat.graph.shapes import TOKENS, Axis
from uzaleat.graph.tensor import FUNCTIONS, Tensor

__all__ = [
    "FUNCTIONS",
    "TOKENS",
    "Axis",
    "Evaluator",
    "ForwardResult",
    "GraphError",
    "Origin",
    "Tensor",
    "ops",
    "scan",
    "traced_at",
]
