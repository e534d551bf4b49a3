"""How a graph uses each weight, which decides whether it can be held in fewer bits, and how LoRA adapts it."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from uzaleat.graph import Tensor
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Parameter
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.views import Transpose
from uzaleat.graph.tensor import Node, nodes_behind


class Use(Enum):
    PRODUCT = auto()  # matmul(x, w)
    TRANSPOSED = auto()  # matmul(x, transpose(w))
    TABLE = auto()  # embedding(w, ids)
    OTHER = auto()


def _matrix_behind(x: Tensor) -> tuple[str, bool] | None:
    """The weight that `x` is, and whether it is turned over."""
    op = x.node.op
    if isinstance(op, Transpose) and len(x.shape) == 2 and (inner := _matrix_behind(x.node.inputs[0])):
        return inner[0], inner[1] != (op.first != op.second)
    return (op.name, False) if isinstance(op, Parameter) else None


def use_in(node: Node) -> tuple[str, Use] | None:
    """If the node is a product with a weight, or a look-up in one."""
    if isinstance(node.op, Matmul) and (found := _matrix_behind(node.inputs[1])):
        return found[0], Use.TRANSPOSED if found[1] else Use.PRODUCT
    if isinstance(node.op, Gather) and isinstance(op := node.inputs[0].node.op, Parameter) and len(op.shape) == 2:
        return op.name, Use.TABLE
    return None


def find_uses(results: Sequence[Tensor]) -> dict[str, set[Use]]:
    uses: dict[str, set[Use]] = defaultdict(set)
    others = list(results)
    for node in nodes_behind(x.node for x in results):
        if found := use_in(node):
            uses[found[0]].add(found[1])
            others.append(node.inputs[found[1] is Use.TABLE])
        elif not (node.inputs and _matrix_behind(node.outputs[0])):  # a transposed weight counts where it is used
            others += node.inputs
    for name, _ in filter(None, map(_matrix_behind, others)):
        uses[name].add(Use.OTHER)
    return uses
