"""LoRA: a model's own weights stay as they are, and each matrix learns a change of low rank."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from uzaleat.engine.weights import Use, Weight, find_uses, use_in
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.elementwise import equal
from uzaleat.graph.ops.indexing import AddToColumns, Gather
from uzaleat.graph.ops.leaves import Constant, Parameter
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.views import reshape, transpose
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.tensor import Array, Node

MAX_TOKENS = 64
_MERGED_TOGETHER = 1024  # rows


@dataclass(frozen=True)
class Adapter:
    rank: int
    tokens: list[int] = field(default_factory=list)  # untrained, so they learn whole in the embedding and the head
    whole: list[str] = field(default_factory=list)  # the weights of a new head, which learn as they are

    def merge(self, name: str, values: Array, read: Callable[[str], Array | None]) -> None:
        """Adds its change to a weight's `values`. `read` gives the adapter's own weights, or None for no such."""
        left, right = read(f"{name}:left"), read(f"{name}:right")
        if left is not None and right is not None:
            matrix = values.reshape(-1, values.shape[-1])
            for start in range(0, len(matrix), _MERGED_TOGETHER):
                matrix[start : start + _MERGED_TOGETHER] += left[start : start + _MERGED_TOGETHER] @ right
        elif right is not None:
            np.add.at(values, self.tokens, right)
        elif left is not None:
            np.add.at(values.T, self.tokens, left.T)


def adapted_name(name: str) -> str:
    """That of the weight which a LoRA's factor changes. Any other name is its own."""
    return name.removesuffix(":left").removesuffix(":right")


class _Change(NamedTuple):
    """Of a weight, seen as a matrix whose columns are its last axis: left times right. None is the tokens' one-hot."""

    left: Tensor | None
    right: Tensor | None


def _one_hot(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    return equal(ids[..., None], Constant(np.array(tokens, np.int32))())


def _low_rank(weight: Weight, uses: set[Use], rank: int) -> _Change:
    """The factor on the side of the outputs starts at zero, so that the model starts as it was."""
    rows, columns = math.prod(weight.shape[:-1]), weight.shape[-1]
    rank = min(rank, rows, columns)
    left, right = (0, columns**-0.5) if uses == {Use.TRANSPOSED} else (weight.shape[-2] ** -0.5, 0)
    return _Change(
        param(f"{weight.name}:left", [rows, rank], std=left), param(f"{weight.name}:right", [rank, columns], std=right)
    )


def _of_tokens(weight: Weight, uses: set[Use], tokens: Sequence[int], vocab: int) -> _Change | None:
    rows, columns = weight.shape
    if Use.PRODUCT in uses and columns == vocab:
        return _Change(param(f"{weight.name}:left", [rows, len(tokens)], std=0), None)
    if rows != vocab:
        return None
    return _Change(None, param(f"{weight.name}:right", [len(tokens), columns], std=0))


def adapted(
    results: Sequence[Tensor], weights: Sequence[Weight], heads: Collection[str], adapter: Adapter, vocab: int
) -> list[Tensor]:
    """The results with a change to each matrix but the embeddings and the `heads`, unless there is no other."""
    uses = find_uses(results)
    matrices = [weight for weight in weights if sum(length > 1 for length in weight.shape) > 1 and weight.initial.lr]
    inner = [weight for weight in matrices if Use.TABLE not in uses[weight.name] and weight.name not in heads]
    if not matrices:
        raise UzaleatError("this model has no matrix for --lora to adapt; leave that out, and all its weights learn")
    changes = {weight.name: _low_rank(weight, uses[weight.name], adapter.rank) for weight in inner or matrices}
    for weight in matrices if adapter.tokens else []:
        if weight.name not in changes and (change := _of_tokens(weight, uses[weight.name], adapter.tokens, vocab)):
            changes[weight.name] = change
    # A product is changed on the side, at the cost of the rank. Any other use, as in a scan, needs the sum itself.
    summed = {name: changes.pop(name) for name in list(changes) if Use.OTHER in uses[name]}

    def spelled_out(change: _Change) -> tuple[Tensor, Tensor]:
        left, right = change
        if left is not None and right is not None:
            return left, right
        one_hot = _one_hot(Constant(np.arange(vocab, dtype=np.int32))(), adapter.tokens)
        return one_hot if left is None else left, transpose(one_hot) if right is None else right

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(op := node.op, Parameter) and op.name in summed:
            return [op() + reshape(Matmul()(*spelled_out(summed[op.name])), op.shape)]
        if not (found := use_in(node)) or found[0] not in changes:
            return None
        # An embedding and a head are spared a one-hot matrix as long as the vocabulary, and its products.
        match found[1], changes[found[0]]:
            case Use.TABLE, (None, Tensor() as rows):
                return [op(*inputs) + _one_hot(inputs[1], adapter.tokens) @ rows]
            case Use.TRANSPOSED, (None, Tensor() as rows):
                return [AddToColumns(tuple(adapter.tokens))(op(*inputs), inputs[0] @ transpose(rows))]
            case Use.PRODUCT, (Tensor() as columns, None):
                return [AddToColumns(tuple(adapter.tokens))(op(*inputs), inputs[0] @ columns)]
        (left, right), use = spelled_out(changes[found[0]]), found[1]
        if use is Use.TABLE:
            return [op(*inputs) + Gather()(left, inputs[1]) @ right]
        first, second = (left, right) if use is Use.PRODUCT else (transpose(right), transpose(left))
        return [op(*inputs) + inputs[0] @ first @ second]

    return rewrite(results, [], rule)[0]
