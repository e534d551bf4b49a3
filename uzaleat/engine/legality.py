"""What a forward pass, or a loss, may not do."""

from collections.abc import Sequence

from uzaleat.graph import TOKENS, ForwardResult, GraphError, Tensor
from uzaleat.graph.loops.body import Slot
from uzaleat.graph.loops.lanes import Scan
from uzaleat.graph.ops.dropout import RandomOp
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Parameter
from uzaleat.graph.ops.training import IS_TRAINING, TRAINING_STEP, Metric, Targets
from uzaleat.graph.shapes import fixed_size, show
from uzaleat.graph.tensor import Node, nodes_behind
from uzaleat.monitor import MAX_METRICS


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
        if node.op.looks_ahead and node.outputs[0].axis and not masked:
            raise GraphError(
                f"this {node.op.label} looks ahead, at the very token that is to be predicted; "
                "an encoder, which learns from masked tokens, says so with the default `masked`",
                node.origin,
            )
        if isinstance(node.op, Targets):
            raise GraphError(
                "these targets reach the logits or the hidden states, which would then see their own answers; "
                "use them only in `extra_loss` and `log_metric`",
                node.origin,
            )
        if _mixes_tokens(node):
            raise GraphError(
                "this mixes the tokens of a batch, so the logits would see the future and other documents; "
                "only sequence ops, such as attention, may look across tokens",
                node.origin,
            )


def check_metrics(metrics: Sequence[Metric], nodes: Sequence[Node]) -> None:
    """They only watch the `nodes` of the model, so they can give it no weight, and no scan to lay in lanes."""
    weights, known, names = {node.op for node in nodes if isinstance(node.op, Parameter)}, set(nodes), set()
    for name, value, origin in metrics:
        names.add(name)
        if len(names) > MAX_METRICS:
            raise GraphError(
                f"log_metric: a model can log {MAX_METRICS} names; those that share one are averaged", origin
            )
        pending = [value.node]
        while pending:
            if (node := pending.pop()) in known:
                continue
            known.add(node)
            pending += [x.node for x in node.inputs]
            if isinstance(op := node.op, Slot):
                raise GraphError(
                    "log_metric: the step of a scan cannot log; return the value, and log it outside", origin
                )
            if isinstance(op, Scan) or (isinstance(op, Parameter) and op not in weights):
                what = f"the weight {op.name!r}" if isinstance(op, Parameter) else "a scan"
                raise GraphError(f"log_metric: this uses {what}, which neither the logits nor `extra_loss` do", origin)


def check_loss(losses: Tensor, logits: Tensor) -> None:
    """Rows pass through the loss a chunk at a time, so each must have its own."""
    if not isinstance(losses, Tensor) or (losses.shape, losses.dtype) != (logits.shape[:1], "float32"):
        raise GraphError(f"expected a loss for each row of the logits, not {losses!r:.60}; the host takes their mean")
    nodes = nodes_behind([losses.node])
    if logits.node not in nodes:
        raise GraphError("the loss does not depend on the logits")
    for node in set(nodes) - set(nodes_behind([logits.node])):
        if (
            isinstance(node.op, Parameter | RandomOp | Targets)
            or node.op in (TRAINING_STEP, IS_TRAINING)
            or node.op.sequence
            or _mixes_tokens(node)
        ):
            raise GraphError("a row's loss can use only its logits and its target: no weight, dropout or other row")


def _mixes_tokens(node: Node) -> bool:
    loses_tokens = any(x.axis for x in node.inputs) and not node.outputs[0].axis
    return bool(loses_tokens or (isinstance(node.op, Gather) and node.inputs[0].axis))
