"""Prefix sharing: where segments begin alike, as under one system text, those tokens go through the model once.

In a causal model, all that a token computes follows from the tokens up to it. So the ops that take one token at a time
move to an axis of the distinct ones. Sequence ops still get whole segments, of copies, and need no kernel of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.head import PICKED, PICKS, TOKEN_IDS, gathered, gathers_tokens, is_per_token, on_axis
from uzaleat.graph import TOKENS, Axis, Tensor, traced_at
from uzaleat.graph.ops.attention import Attention
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.tensor import Array, nodes_behind

DISTINCT = Axis("distinct")
_DISTINCT_IDS = Input("distinct_tokens", (DISTINCT,), "int32")()
_FIRSTS = Input("firsts", (DISTINCT,), "int32")()
_COPIES = Input("copies", (TOKENS,), "int32")()
_DISTINCT_PICKS = Input("distinct_picks", (PICKED,), "int32")()


class Distinct(NamedTuple):
    """Of a batch: its tokens that differ from all others in themselves or in what comes before them."""

    firsts: Array  # [distinct]: where each first stands, in order
    copies: Array  # [tokens]: the number of each token's

    @classmethod
    def of(cls, batch: Batch) -> "Distinct":
        bounds, names = batch.bounds.tolist(), np.arange(len(batch.inputs))
        spans = sorted(map(slice, bounds, bounds[1:]), key=lambda span: batch.inputs[span].tobytes())
        for before, span in pairwise(spans):  # in that order, a neighbour has most in common
            count = common_length(batch.inputs[before], batch.inputs[span])
            names[span][:count] = names[before][:count]
        _, places, inverse = np.unique(names, return_index=True, return_inverse=True)
        firsts = np.sort(places)
        return cls(firsts, np.searchsorted(firsts, places)[inverse])

    def feeds(self, usual: dict[str, Array]) -> dict[str, Array]:
        """In place of a slot, each segment tells how many of its tokens are copies."""
        segments = usual["segments"].copy()
        ends = np.searchsorted(self.firsts, segments[:, 0] + segments[:, 1])
        segments[:, 3] = segments[:, 1] - np.diff(ends, prepend=0)
        distinct = {"distinct_tokens": usual["tokens"][self.firsts], "distinct_picks": self.copies[usual["picks"]]}
        return usual | self._asdict() | distinct | {"segments": segments}


def distinct_room(tokens: int, context: int, share: float) -> int:
    """The distinct tokens that a micro-batch of so many holds; 0 if that is all, and so it shares nothing."""
    room = max(context, math.ceil(tokens * share))
    return room if room < tokens else 0


def common_length(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    return int(np.argmin(np.append(a[:length] == b[:length], False)))


def with_shared_prefixes(results: Sequence[Tensor]) -> list[Tensor]:
    """The same results, of a model that looks at no later token and draws nothing at random."""
    distinct: dict[Tensor, Tensor] = {}  # each of these has that one's rows, without the copies
    whole: dict[Tensor, Tensor] = {}

    def with_copies(x: Tensor) -> Tensor:
        if x not in whole:
            whole[x] = gathered(distinct[x], _COPIES)
        return whole[x]

    for node in nodes_behind(y.node for y in results):
        op, by_token = node.op, [x for x in node.inputs if x.axis == TOKENS]
        is_shared = all(x in distinct for x in by_token)  # not so the targets, nor what follows from them
        with traced_at(node.origin):
            if op == TOKEN_IDS.node.op:
                distinct[node.outputs[0]], whole[node.outputs[0]] = _DISTINCT_IDS, TOKEN_IDS
            elif not node.inputs:
                whole.update(zip(node.outputs, node.outputs, strict=True))
            elif is_shared and is_per_token(node) and node.outputs[0].axis == TOKENS and not gathers_tokens(node):
                inputs = [distinct[x] if x.axis else whole[x] for x in node.inputs]
                distinct.update(zip(node.outputs, on_axis(op, DISTINCT).node(*inputs).outputs, strict=True))
            elif by_token and is_shared and node.inputs[-1].node.op == PICKS.node.op:
                whole[node.outputs[0]] = op(distinct[node.inputs[0]], _DISTINCT_PICKS)
            else:
                if isinstance(op, Attention) and is_shared and by_token:
                    op = replace(op, spec=replace(op.spec, skips_copies=True))
                outputs = op.node(*map(with_copies, node.inputs)).outputs
                for old, new in zip(node.outputs, outputs, strict=True):
                    if op.sequence and is_shared and old.axis == TOKENS:
                        distinct[old] = Gather()(new, _FIRSTS)
                    else:
                        whole[old] = new
    return list(map(with_copies, results))
