"""The end of a forward pass: its last matmuls and the per-token ops after them, which only wanted tokens go through."""

from uzaleat.graph import TOKENS, Axis, Tensor, traced_at
from uzaleat.graph.ops.dropout import RandomOp
from uzaleat.graph.ops.experts import OrderByExpert
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.tensor import Node, Op, ShapedOp, nodes_behind

TOKEN_IDS = Input("tokens", (TOKENS,), "int32")()
PICKED = Axis("picked")  # the tokens whose logits are wanted
PICKS = Input("picks", (PICKED,), "int32")()


def is_per_token(node: Node) -> bool:
    return bool(node.outputs[0].axis and node.inputs and not (node.op.sequence or isinstance(node.op, RandomOp)))


def on_axis(op: Op, axis: Axis) -> Op:
    return op.with_shape((axis, *op.shape[1:])) if isinstance(op, ShapedOp) else op


def gathered(x: Tensor, ids: Tensor) -> Tensor:
    """An order of experts counts the places of all the tokens, so it is made again."""
    return x.node.op(gathered(x.node.inputs[0], ids)) if isinstance(x.node.op, OrderByExpert) else Gather()(x, ids)


def _head(logits: Tensor) -> list[Node]:
    head: set[Node] = set()
    pending = [logits.node]
    while pending:
        node = pending.pop()
        if is_per_token(node) and node not in head:
            head.add(node)
            pending += [] if isinstance(node.op, Matmul) else [x.node for x in node.inputs]
    return sorted(head, key=lambda node: node.serial)


def _tail(logits: Tensor) -> list[Node]:
    """The head, and all else that no other token depends on: in a transformer, most of the last layer."""
    nodes = nodes_behind([logits.node])
    whole = set(nodes_behind(node for node in nodes if not is_per_token(node) or gathers_tokens(node)))
    return [node for node in nodes if node not in whole]


def gathers_tokens(node: Node) -> bool:
    return isinstance(node.op, Gather) and bool(node.inputs[0].axis)


def last_matmuls(logits: Tensor) -> list[Node]:
    return [node for node in _head(logits) if isinstance(node.op, Matmul)]


def for_picked_tokens(logits: Tensor, few: bool = False) -> Tensor:
    """The logits of the picked tokens alone: the head moves to their axis. If they are `few`, all moves that can."""
    moved: dict[Tensor, Tensor] = {}

    def picked(x: Tensor) -> Tensor:
        if x.axis and x not in moved:
            moved[x] = gathered(x, PICKS)
        return moved.get(x, x)

    for node in _tail(logits) if few else _head(logits):
        op = on_axis(node.op, PICKED)
        with traced_at(node.origin):
            moved.update(zip(node.outputs, op.node(*map(picked, node.inputs)).outputs, strict=True))
    return picked(logits)
