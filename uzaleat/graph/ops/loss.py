"""Cross-entropy."""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor


@dataclass(frozen=True)
class CrossEntropy(Op):
    """From logits [rows, V] and targets [rows], each row's loss and the log of its summed exponentials."""

    reads = Layout.DENSE
    kernel = "cross_entropy"

    def infer(self, logits: Tensor, targets: Tensor) -> list[Spec]:
        return [Spec(targets.shape), Spec(targets.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [CrossEntropyGrad()(*node.inputs, node.outputs[1], grad), None]

    def reference(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        check_ids(targets, logits.shape[1])
        peak = logits.max(-1)
        log_sum = peak + np.log(np.exp(logits - peak[:, None]).sum(-1))
        return log_sum - logits[np.arange(len(targets)), targets], log_sum


@dataclass(frozen=True)
class CrossEntropyGrad(Op):
    reads = Layout.DENSE
    overwrites = (0,)
    kernel = "cross_entropy_grad"

    def infer(self, logits: Tensor, targets: Tensor, log_sum: Tensor, grad: Tensor) -> list[Spec]:
        return [Spec(logits.shape)]

    def reference(self, logits: Array, targets: Array, log_sum: Array, grad: Array) -> Array:
        check_ids(targets, logits.shape[1])
        result: Array = np.exp(logits - log_sum[:, None])
        result[np.arange(len(targets)), targets] -= 1
        result *= grad[:, None]
        return result


@public
def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss in nats, from `logits` of shape [rows, V] and the whole numbers `targets` of shape [rows]."""
    if (len(logits.shape), logits.shape[:1], logits.dtype, targets.dtype) != (2, targets.shape, "float32", "int32"):
        raise GraphError(
            f"cross_entropy takes logits [rows, V] and whole numbers [rows], and got {logits} and {targets}"
        )
    return CrossEntropy()(logits, targets)
