"""Constant folding for inference: what hangs on weights alone is computed once, and not in each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.engine.quantization import Quantized
from uzaleat.engine.weights import Holder, Weight
from uzaleat.graph import Tensor
from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Constant, Initial, Parameter, Variable
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.reductions import Reduce
from uzaleat.graph.ops.views import Broadcast, Transpose, is_view
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.shapes import fixed_dims, fixed_size
from uzaleat.graph.tensor import Array, Node, nodes_behind

SMALL = 4096  # elements. So few cost nothing to hold; and if they follow from constants, nothing to compute


@dataclass(frozen=True, eq=False)
class Expression:
    """A value that follows from the weights, and how it is held."""

    value: Tensor
    exact: Tensor  # the same, on weights that are all in fp32
    holders: Sequence[Holder]
    quantized: Quantized | None

    def exact_on(self, values: Mapping[str, Array]) -> Tensor:
        """With these values in the places of those variables."""
        given = {name: [Constant(np.asarray(array, np.float32))()] for name, array in values.items()}
        return rewrite(
            [self.exact], [], lambda node, _: given.get(node.op.name) if isinstance(node.op, Variable) else None
        )[0][0]


@dataclass(frozen=True)
class Precomputed(Variable):
    """One of an expression's holders. The device keeps it up to date."""

    expression: Expression = field(compare=False, kw_only=True)


def with_expressions(
    outputs: Sequence[Tensor], effects: Sequence[Node], expressions: Sequence[Expression]
) -> tuple[list[Tensor], list[Node]]:
    """The same graph, in which each holder knows what it holds."""
    held = {holder.name: Precomputed(*holder, expression=one)() for one in expressions for holder in one.holders}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        return [held[node.op.name]] if isinstance(node.op, Variable) and node.op.name in held else None

    return rewrite(outputs, effects, rule) if held else (list(outputs), list(effects))


def _fixed_nodes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Those whose values follow from weights and constants, each with the size of the largest of these."""
    fixed: dict[Node, int] = {}
    for node in nodes:
        is_fed = node.op.external and not isinstance(node.op, Parameter)
        if not is_fed and all(x.node in fixed for x in node.inputs) and not any(y.axis for y in node.outputs):
            fixed[node] = max((fixed[x.node] for x in node.inputs), default=fixed_size(node.outputs[0].shape))
    return fixed


def _factored(results: Sequence[Tensor]) -> list[Tensor]:
    """`x @ (a @ b)` as `x @ a @ b`, where a and b together are smaller than their product."""
    fixed = _fixed_nodes(nodes_behind(y.node for y in results))

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node in fixed or not (isinstance(node.op, Matmul) and isinstance((w := inputs[1]).node.op, Matmul)):
            return None
        a, b = w.node.inputs
        return [inputs[0] @ a @ b] if fixed_size(a.shape) + fixed_size(b.shape) < fixed_size(w.shape) else None

    return rewrite(results, [], rule)[0]


def _worth_holding(nodes: Sequence[Node], quantizes: bool) -> set[Tensor]:
    """A view costs nothing, so what it shows is held in its place, unless it is a matrix that can be quantized.

    An elementwise op fuses with its operand, which then never exists whole; so one that grows is left to it.
    """
    fixed, held, seen = _fixed_nodes(nodes), set(), set()
    pending = [(x, node) for node in nodes if node not in fixed for x in node.inputs if x.node in fixed]
    while pending:
        x, reader = pair = pending.pop()
        if pair in seen or not x.node.inputs or (x.is_known and fixed_size(x.shape) < SMALL):
            continue
        seen.add(pair)
        is_matrix = isinstance(reader.op, Matmul | Gather) and len(x.shape) == 2 and fixed_size(x.shape) >= SMALL
        is_fused = isinstance(reader.op, Elementwise | Reduce) or is_view(reader)
        if is_view(x.node) and not (quantizes and is_matrix and not isinstance(x.node.op, Transpose | Broadcast)):
            pending.append((x.node.inputs[0], reader))
        elif is_fused and isinstance(x.node.op, Elementwise) and fixed_size(x.shape) > max(SMALL, fixed[x.node]):
            pending += [(operand, x.node) for operand in x.node.inputs]
        else:
            held.add(x)
    return held


def precomputed(results: Sequence[Tensor], quantizes: bool) -> tuple[list[Tensor], dict[Weight, Tensor]]:
    """The results, on new weights that stand for such expressions; and the expression of each."""
    results = _factored(results)
    nodes = nodes_behind(y.node for y in results)
    held, stand_ins, expressions = _worth_holding(nodes, quantizes), {}, dict[Weight, Tensor]()
    for y in (y for node in nodes for y in node.outputs if y in held):
        shape = fixed_dims(y.shape)
        weight = Weight(f"precomputed:{len(expressions)}", shape, Initial(None, None, None, 0.0, False))
        stand_ins[y], expressions[weight] = Parameter(weight.variable, shape, y.dtype)(), y

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [stand_ins.get(old, new) for old, new in zip(node.outputs, node.again(inputs).outputs, strict=True)]

    return rewrite(results, [], rule)[0], expressions
