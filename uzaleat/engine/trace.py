"""A forward pass, traced once and checked: its weights, and its graph for training, scoring and decoding."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from uzaleat.engine.weights import find_weights
from uzaleat.graph import TOKENS, Axis, ForwardResult, GraphError, Tensor, traced_at
from uzaleat.graph.loops.body import refuse_slots
from uzaleat.graph.loops.lanes import Lanes, Scan
from uzaleat.graph.ops.attention import Attention
from uzaleat.graph.ops.dropout import Dropout
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Input, Parameter
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.sequence import Positions
from uzaleat.graph.ops.updates import assign
from uzaleat.graph.rewrite import Rule, rewrite
from uzaleat.graph.shapes import fixed_size, show
from uzaleat.graph.tensor import DecodeState, Node, Op, ShapedOp, nodes_behind

Forward = Callable[[Tensor], ForwardResult]

PICKED = Axis("picked")  # the tokens whose logits are wanted
TOKEN_IDS = Input("tokens", (TOKENS,), "int32")()
PICKS = Input("picks", (PICKED,), "int32")()


def _check_result(result: ForwardResult, vocab: int) -> None:
    logits, extra = result.logits, result.extra_loss
    if logits.shape != (TOKENS, vocab) or logits.dtype != "float32":
        raise GraphError(
            f"the logits must be real numbers of shape [tokens, {vocab}], not {logits}", logits.node.origin
        )
    if extra is not None and (extra.axis or fixed_size(extra.shape) != 1):
        raise GraphError(f"extra_loss must be one number, not {show(extra.shape)}; take its mean", extra.node.origin)
    for node in nodes_behind([logits.node]):
        if isinstance(node.op, Attention) and node.outputs[0].axis and not node.op.sight.causal:
            raise GraphError("this attention looks ahead, at the very token that is to be predicted", node.origin)
        loses_tokens = any(x.axis for x in node.inputs) and not node.outputs[0].axis
        if loses_tokens or (isinstance(node.op, Gather) and node.inputs[0].axis):
            raise GraphError(
                "this mixes the tokens of a batch, so the logits would see the future and other documents; "
                "only sequence ops, such as attention, may look across tokens",
                node.origin,
            )


def _for_picked_tokens(logits: Tensor) -> Tensor:
    """The logits of the picked tokens alone: the last matmul, and the per-token ops after it, move to their axis."""
    head: set[Node] = set()
    pending = [logits.node]
    while pending:
        node = pending.pop()
        movable = node.outputs[0].axis and node.inputs and not (node.op.sequence or isinstance(node.op, Dropout))
        if movable and node not in head:
            head.add(node)
            pending += [] if isinstance(node.op, Matmul) else [x.node for x in node.inputs]

    moved: dict[Tensor, Tensor] = {}

    def picked(x: Tensor) -> Tensor:
        if x.axis and x not in moved:
            moved[x] = Gather()(x, PICKS)
        return moved.get(x, x)

    for node in sorted(head, key=lambda node: node.serial):
        op = node.op.with_shape((PICKED, *node.op.shape[1:])) if isinstance(node.op, ShapedOp) else node.op
        with traced_at(node.origin):
            moved.update(zip(node.outputs, op.node(*map(picked, node.inputs)).outputs, strict=True))
    return picked(logits)


class Trace:
    def __init__(self, forward: Forward, vocab: int) -> None:
        result = forward(TOKEN_IDS)
        _check_result(result, vocab)
        self.vocab = vocab
        self._results = [result.logits] + ([] if result.extra_loss is None else [result.extra_loss])
        self._nodes = nodes_behind(x.node for x in self._results)
        refuse_slots(self._nodes)
        self.weights = find_weights(self._nodes)
        self.learning_weights = [weight for weight in self.weights if weight.initial.lr]
        self.tensors = {weight.name: Parameter(weight.variable, weight.shape)() for weight in self.weights}

    def _has(self, *kinds: type[Op]) -> bool:
        return any(isinstance(node.op, kinds) and node.outputs[0].axis for node in self._nodes)

    @property
    def has_scan(self) -> bool:
        """Then its plans need lanes."""
        return self._has(Scan)

    @property
    def is_bounded(self) -> bool:
        """Whether it needs to know where a token stands, and so cannot read past its context."""
        return self._has(Attention, Positions)

    def _variant(self, change: Rule, results: int) -> list[Tensor]:
        def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            return [self.tensors[node.op.name]] if isinstance(node.op, Parameter) else change(node, inputs)

        logits, *others = rewrite(self._results[:results], [], rule)[0]
        return [_for_picked_tokens(logits), *others]

    def for_training(self, lanes: Lanes | None = None) -> tuple[Tensor, Tensor | None]:
        """The picked tokens' logits, and the model's extra loss."""
        salts = itertools.count()

        def change(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if isinstance(node.op, Scan) and lanes:
                return node.op.laid(inputs, lanes)[0]
            return [dataclasses.replace(node.op, salt=next(salts))(*inputs)] if isinstance(node.op, Dropout) else None

        logits, *extra = self._variant(change, 2)
        return logits, extra[0] if extra else None

    def for_inference(self, lanes: Lanes | None = None) -> Tensor:
        """The picked tokens' logits."""
        return self.for_decoding(None, lanes)[0]

    def for_decoding(self, state: DecodeState | None, lanes: Lanes | None) -> tuple[Tensor, list[Node]]:
        """The logits, with sequence ops that keep their state, and the effects that store it. A slot is a lane."""
        effects = []

        def change(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if isinstance(op := node.op, Scan) and lanes:
                held = [state.kept(first.shape) for first in inputs[: op.states]] if state else []
                outputs, lasts = op.laid(inputs, lanes, held)
                effects.extend(assign(held, lasts) if held else [])
                return outputs
            replacement = op.for_inference(inputs, state)
            return None if replacement is None else [replacement]

        return self._variant(change, 1)[0], effects
