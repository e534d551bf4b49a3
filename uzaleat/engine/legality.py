"""What a forward pass, or a loss, may not do."""

from uzaleat.graph import TOKENS, ForwardResult, GraphError, Tensor
from uzaleat.graph.ops.attention import Attention
from uzaleat.graph.ops.dropout import Dropout
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Parameter
from uzaleat.graph.shapes import fixed_size, show
from uzaleat.graph.tensor import Node, nodes_behind


def check_result(result: ForwardResult, vocab: int, masked: bool) -> None:
    logits, extra = result.logits, result.extra_loss
    if logits.shape != (TOKENS, vocab) or logits.dtype != "float32":
        raise GraphError(
            f"the logits must be real numbers of shape [tokens, {vocab}], not {logits}", logits.node.origin
        )
    if extra is not None and (extra.axis or fixed_size(extra.shape) != 1):
        raise GraphError(f"extra_loss must be one number, not {show(extra.shape)}; take its mean", extra.node.origin)
    check_causal(logits, masked)


def check_causal(result: Tensor, masked: bool) -> None:
    for node in nodes_behind([result.node]):
        if isinstance(node.op, Attention) and node.outputs[0].axis and not (node.op.spec.causal or masked):
            raise GraphError(
                "this attention looks ahead, at the very token that is to be predicted; "
                "an encoder, which learns from masked tokens, says so with the default `masked`",
                node.origin,
            )
        if _mixes_tokens(node):
            raise GraphError(
                "this mixes the tokens of a batch, so the logits would see the future and other documents; "
                "only sequence ops, such as attention, may look across tokens",
                node.origin,
            )


def check_loss(losses: Tensor, logits: Tensor) -> None:
    """Rows pass through the loss a chunk at a time, so each must have its own."""
    if not isinstance(losses, Tensor) or (losses.shape, losses.dtype) != (logits.shape[:1], "float32"):
        raise GraphError(f"expected a loss for each row of the logits, not {losses!r:.60}; the host takes their mean")
    nodes = nodes_behind([losses.node])
    if logits.node not in nodes:
        raise GraphError("the loss does not depend on the logits")
    for node in set(nodes) - set(nodes_behind([logits.node])):
        if isinstance(node.op, Parameter | Dropout) or node.op.sequence or _mixes_tokens(node):
            raise GraphError("a row's loss can use only its logits and its target: no weight, dropout or other row")


def _mixes_tokens(node: Node) -> bool:
    loses_tokens = any(x.axis for x in node.inputs) and not node.outputs[0].axis
    return bool(loses_tokens or (isinstance(node.op, Gather) and node.inputs[0].axis))
