"""LoRA: a model's own weights stay as they are, and each matrix learns a change of low rank."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from uzaleat.engine.quantization import LazyWeight, Values
from uzaleat.engine.weights import Use, Weight, find_uses, use_in
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.merging import MergedMatrix, seed_of
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.dropout import dropout
from uzaleat.graph.ops.elementwise import equal
from uzaleat.graph.ops.indexing import AddToColumns, Gather
from uzaleat.graph.ops.leaves import Constant, Parameter
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.views import reshape, transpose
from uzaleat.graph.quantization import RowsOf
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.tensor import Array, Node
from uzaleat.options import TrainOptions

MAX_TOKENS = 64
_MERGED_TOGETHER = 1024  # rows


ReadFactor = Callable[[str], Array | None]  # NAME:left or NAME:right; None for no such


@dataclass(frozen=True)
class Adapter:
    rank: int
    tokens: list[int] = field(default_factory=list)  # untrained, so they learn whole in the embedding and the head
    whole: list[str] = field(default_factory=list)  # weights that learn as they are, such as those of a new head
    alpha: float | None = None  # the change is scaled by this over the rank; None for the rank itself
    dropout: float = 0.0  # of what goes into the factors
    targets: list[str] = field(default_factory=list)  # that chose the `matrices`
    matrices: dict[str, tuple[int, float]] | None = None  # the rank and scale of each; None for all the inner ones
    origin: str | None = None  # of one that was read: the digest of its weights

    def check(self, vocab: int) -> None:
        """Raises an OptionError or a ValueError for what a file may hold, and no command could make."""
        TrainOptions(lora=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout)
        for rank, scale in set((self.matrices or {}).values()):
            TrainOptions(lora=rank, lora_alpha=scale)
        if len(self.tokens) > MAX_TOKENS or not all(0 <= token < vocab for token in self.tokens):
            raise ValueError(f"the adapter's tokens are not up to {MAX_TOKENS} of the model's")

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank

    def scale_of(self, name: str) -> float:
        """Of a weight's two factors. The rows of tokens have none."""
        return self.matrices[name][1] if self.matrices and name in self.matrices else self.scale

    def factors(self, name: str, shape: Sequence[int], read: ReadFactor) -> tuple[Array, Array] | None:
        """Two matrices whose product is its change to a weight of that shape, scale and all. None for no change."""
        left, right = read(f"{name}:left"), read(f"{name}:right")
        if left is not None and right is not None:
            return left, right * np.float32(self.scale_of(name))
        if left is None and right is None:
            return None
        one_hot = np.zeros((shape[0 if left is None else -1], len(self.tokens)), np.float32)
        one_hot[self.tokens, np.arange(len(self.tokens))] = 1
        return one_hot if left is None else left, one_hot.T if right is None else right

    def merged(self, name: str, values: Values, read: ReadFactor) -> Values:
        """A weight with its change. An array is changed in place, and a matrix that is not read yet stays so."""
        if not (factors := self.factors(name, values.shape, read)):
            return values
        left, right = factors
        if (len(left), right.shape[1:], left.shape[1:]) != (
            math.prod(values.shape[:-1]),
            values.shape[-1:],
            right.shape[:1],
        ):
            raise ValueError("the factors have not the weight's shape")
        if isinstance(values, LazyWeight):
            left, right = (right.T, left.T) if values.transposed else factors
            change = RowsOf(values.matrix.shape, lambda rows: left[rows] @ right)
            return LazyWeight(MergedMatrix(values.matrix, change, seed_of(name)), values.transposed)
        matrix = values.reshape(-1, values.shape[-1])
        for start in range(0, len(matrix), _MERGED_TOGETHER):
            matrix[start : start + _MERGED_TOGETHER] += left[start : start + _MERGED_TOGETHER] @ right
        return values


def adapted_name(name: str) -> str:
    """That of the weight which a LoRA's factor changes. Any other name is its own."""
    return name.removesuffix(":left").removesuffix(":right")


class _Change(NamedTuple):
    """Of a weight, seen as a matrix whose columns are its last axis: left times right. None is the tokens' one-hot."""

    left: Tensor | None
    right: Tensor | None
    scale: float = 1.0

    def scaled(self, x: Tensor) -> Tensor:
        return x if self.scale == 1 else x * self.scale


def _one_hot(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    return equal(ids[..., None], Constant(np.array(tokens, np.int32))())


def _low_rank(weight: Weight, uses: set[Use], adapter: Adapter) -> _Change:
    """The factor on the side of the outputs starts at zero, so that the model starts as it was."""
    rows, columns = math.prod(weight.shape[:-1]), weight.shape[-1]
    rank = adapter.matrices[weight.name][0] if adapter.matrices else min(adapter.rank, rows, columns)
    rows_start_at_zero = uses == {Use.TRANSPOSED} or (adapter.matrices and Use.TABLE in uses)
    left, right = (0, columns**-0.5) if rows_start_at_zero else (weight.shape[-2] ** -0.5, 0)
    return _Change(
        param(f"{weight.name}:left", [rows, rank], std=left),
        param(f"{weight.name}:right", [rank, columns], std=right),
        adapter.scale_of(weight.name),
    )


def token_side(shape: Sequence[int], uses: set[Use], vocab: int) -> Literal["left", "right"] | None:
    """The factor that holds the changes of tokens, if the weight has an axis of them."""
    if len(shape) != 2:
        return None
    return "left" if Use.PRODUCT in uses and shape[1] == vocab else "right" if shape[0] == vocab else None


def _of_tokens(weight: Weight, side: str, count: int) -> _Change:
    if side == "left":
        return _Change(param(f"{weight.name}:left", [weight.shape[0], count], std=0), None)
    return _Change(None, param(f"{weight.name}:right", [count, weight.shape[1]], std=0))


def is_adaptable(weight: Weight) -> bool:
    return sum(length > 1 for length in weight.shape) > 1 and bool(weight.initial.lr)


def adapted(
    results: Sequence[Tensor], weights: Sequence[Weight], heads: Collection[str], adapter: Adapter, vocab: int
) -> list[Tensor]:
    """The results with its changes. By default those are to all but embeddings and `heads`, unless that is none."""
    uses = find_uses(results)
    matrices = list(filter(is_adaptable, weights))
    inner = [weight for weight in matrices if Use.TABLE not in uses[weight.name] and weight.name not in heads]
    if not matrices:
        raise UzaleatError("this model has no matrix for --lora to adapt; leave that out, and all its weights learn")
    chosen = (inner or matrices) if adapter.matrices is None else [w for w in matrices if w.name in adapter.matrices]
    changes = {weight.name: _low_rank(weight, uses[weight.name], adapter) for weight in chosen}
    for weight in matrices if adapter.tokens else []:
        if weight.name not in changes and (side := token_side(weight.shape, uses[weight.name], vocab)):
            changes[weight.name] = _of_tokens(weight, side, len(adapter.tokens))
    # A product is changed on the side, at the cost of the rank. Any other use, as in a scan, needs the sum itself.
    summed = {name: changes.pop(name) for name in list(changes) if Use.OTHER in uses[name]}
    if adapter.dropout and (undropped := [weight.name for weight in chosen if weight.name in summed]):
        raise UzaleatError(
            f"--lora-dropout drops what goes into a product, and {undropped[0]} is used in another way, as in a "
            "scan; leave it out, or add --lora-targets all-linear"
        )

    def spelled_out(change: _Change) -> tuple[Tensor, Tensor]:
        left, right, _ = change
        if left is not None and right is not None:
            return left, right
        one_hot = _one_hot(Constant(np.arange(vocab, dtype=np.int32))(), adapter.tokens)
        return one_hot if left is None else left, transpose(one_hot) if right is None else right

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(op := node.op, Parameter) and op.name in summed:
            left, right = spelled_out(change := summed[op.name])
            return [op() + reshape(Matmul()(left, change.scaled(right)), op.shape)]
        if not (found := use_in(node)) or found[0] not in changes:
            return None
        # An embedding and a head are spared a one-hot matrix as long as the vocabulary, and its products.
        match found[1], (change := changes[found[0]]):
            case Use.TABLE, (None, Tensor() as rows, _):
                return [op(*inputs) + _one_hot(inputs[1], adapter.tokens) @ rows]
            case Use.TRANSPOSED, (None, Tensor() as rows, _):
                return [AddToColumns(tuple(adapter.tokens))(op(*inputs), inputs[0] @ transpose(rows))]
            case Use.PRODUCT, (Tensor() as columns, None, _):
                return [AddToColumns(tuple(adapter.tokens))(op(*inputs), inputs[0] @ columns)]
        (left, right), use = spelled_out(change), found[1]
        if use is Use.TABLE:
            return [op(*inputs) + change.scaled(Gather()(left, inputs[1])) @ right]
        first, second = (left, right) if use is Use.PRODUCT else (transpose(right), transpose(left))
        is_dropped = adapter.dropout and change.left is not None and change.right is not None
        x = dropout(inputs[0], adapter.dropout) if is_dropped else inputs[0]
        return [op(*inputs) + change.scaled(x @ first) @ second]

    return rewrite(results, [], rule)[0]
