"""What a pretrained model needs before it can learn from some data: an adapter, new tokens, a scorer, a context.

A published base model reserves special tokens for later use. Their rows of the embedding and the head are zero, or all
alike, or still random. LoRA leaves those matrices frozen, so it could not teach the model to write one of them.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from uzaleat.data import Documents
from uzaleat.data.store import MATCHES, token_ids
from uzaleat.engine import Adapter, FirstState
from uzaleat.engine.head import TOKEN_IDS, last_matmuls
from uzaleat.engine.lora import MAX_TOKENS
from uzaleat.engine.quantization import rows_of
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Use, use_in
from uzaleat.errors import UzaleatError
from uzaleat.graph.quantization import Rows, row_pieces
from uzaleat.graph.tensor import nodes_behind
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.weights import Read
from uzaleat.monitor import Monitor
from uzaleat.objectives import objective_for
from uzaleat.options import TrainOptions
from uzaleat.plugins.runtime import Runtime
from uzaleat.pooling import Pooling
from uzaleat.tokenizer import Tokenizer
from uzaleat.training.plan.classifier import classifier_for
from uzaleat.training.plan.datasets import TrainingData
from uzaleat.training.plan.lora import adapter_for
from uzaleat.training.plan.sizing import dialogue_context

# A distance between rows, as a share of the matrix's spread. From their nearest, the turn tokens of SmolLM2-135M lie
# 0.02 to 0.04 away, and those of its instruction-tuned models 0.13 to 0.2.
ALIKE = 0.1
FALSE_NEIGHBOUR = 1e-3  # the probability that a random row seems related to another
REFERENCE_ROWS = 9
CHUNK_TOKENS = 1 << 16

Mask = NDArray[np.bool]

TEXT_CONTEXT = 256
MIN_CONTEXT, MIN_DIALOGUE_CONTEXT = 64, 128  # the second has room for a general prompt and its reply


class _Usage(NamedTuple):
    """For each token of the vocabulary."""

    is_read: Mask
    is_target: Mask


class _Rows:
    """An embedding or a head, as [vocab, width], which is read a piece at a time.

    `einsum` takes no threads or buffers, which BLAS would keep.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, (vocab, width) = rows, rows.shape
        # Whatever the other rows are, the cosine of each with a random row has a variance of 1 / width.
        self._chance = math.sqrt(2 * math.log(vocab / FALSE_NEIGHBOUR) / width)

    def _judged(self, tokens: list[int]) -> tuple[Mask, Mask]:
        """Whether each one's row is next to another, or to zero, or to the mean, where added tokens usually start;
        and whether it is random: no other row points its way more than one would by chance."""
        own = np.vstack([self._rows[token : token + 1] for token in tokens])
        own_squares = np.einsum("tw,tw->t", own, own)
        nearest, is_related = own_squares, np.zeros(len(own), np.bool)
        total, total_squares = np.zeros(own.shape[1]), 0.0
        for first, piece in row_pieces(self._rows):
            squares, products = np.einsum("vw,vw->v", piece, piece)[:, None], np.einsum("vw,tw->vt", piece, own)
            is_other = np.arange(first, first + len(piece))[:, None] != tokens
            nearest = np.minimum(nearest, (squares + own_squares - 2 * products).min(0, where=is_other, initial=np.inf))
            is_related |= (is_other & (abs(products) > self._chance * np.sqrt(squares * own_squares))).any(0)
            total, total_squares = total + piece.sum(0), total_squares + float(squares.sum())
        mean = total / self._rows.shape[0]
        variance = total_squares / self._rows.shape[0] - mean @ mean
        return np.minimum(nearest, np.square(own - mean).sum(1)) <= ALIKE**2 * variance, ~is_related

    def untrained(self, tokens: list[int], references: list[int]) -> list[int]:
        """`references` are ordinary tokens. In a narrow model even those look random, and then that tells nothing."""
        is_alike, is_random = self._judged(tokens + references)
        tells = 2 * is_random[len(tokens) :].sum() < len(references)
        return list(compress(tokens, is_alike | is_random & tells))


def _usage(documents: Documents, tokenizer: Tokenizer, masked: bool) -> _Usage:
    usage = _Usage(*np.zeros((2, tokenizer.vocab_size), np.bool))
    end = max(int((entries["start"] + entries["length"]).max()) for _, entries in documents.index.chunks()) + 1
    for start in range(0, end, CHUNK_TOKENS):
        stored = documents.store.read(np.arange(start, min(start + CHUNK_TOKENS, end)))
        usage.is_read[token_ids(stored)] = usage.is_target[stored[stored >= 0]] = True
    if masked:
        usage.is_read[tokenizer.mask_id] = True
        usage.is_target[list(tokenizer.control_ids)] = False
    return usage


def _token_matrices(trace: Trace) -> dict[str, Use]:
    """The embeddings and the heads, by name. One that is both counts as an embedding."""
    logits, shapes = trace.for_inference(), {weight.variable: weight.shape for weight in trace.own_weights}
    lookups = [node for node in nodes_behind([logits.node]) if any(x.node.op == TOKEN_IDS.node.op for x in node.inputs)]
    return {
        name.removeprefix("weights."): use
        for name, use in filter(None, map(use_in, last_matmuls(logits) + lookups))
        if name in shapes and shapes[name][use is Use.PRODUCT] == trace.vocab
    }


def untrained_tokens(
    trace: Trace, read: Read, documents: Documents, tokenizer: Tokenizer, new_turns: Iterable[int]
) -> set[int]:
    """A head counts only for the tokens that are predicted: no model learns to write the one that opens a text."""
    usage = _usage(documents, tokenizer, trace.masked)
    found = {token for token in new_turns if usage.is_read[token]} - {tokenizer.start_id, tokenizer.end_id}
    ordinary = np.setdiff1d(np.flatnonzero(usage.is_target[: trace.vocab]), tokenizer.added_ids)
    references = ordinary[:: len(ordinary) // REFERENCE_ROWS + 1].tolist()
    shapes = {weight.name: weight.shape for weight in trace.own_weights}
    for name, use in _token_matrices(trace).items():
        is_used = usage.is_read if use is Use.TABLE else usage.is_target
        tokens = [token for token in tokenizer.added_ids if token < trace.vocab and is_used[token]]
        values = read(name) if set(tokens) - found else None
        if values is not None and values.shape == shapes[name]:  # a damaged file is refused when it is loaded
            found.update(_Rows(rows_of(values, use is Use.PRODUCT)).untrained(tokens, references))
        del values
    return found


def extended(
    header: Header, runtime: Runtime, read: Read, data: TrainingData, options: TrainOptions, monitor: Monitor
) -> Header:
    """The same model with all that this run adds to it. `model` runs it as it was, and `read` gives its weights."""
    tokenizer, adapter = data.tokenizer, adapter_for(header.adapter, runtime, options)
    if tokenizer.chat_template != header.tokenizer.chat_template and options.template is None:
        monitor.note("It has no chat template, so it gets ChatML's, and learns the tokens that begin and end a turn.")
    first_state = _first_state(header, options)
    is_on_tokens = objective_for(data.train.grouped).output == "logits"
    if gains_head := is_on_tokens and not (header.has_head or data.train.choices):
        adapter = _with_head(adapter, runtime, monitor)
    if freezing := "--state-tuning" if first_state == "learning" else adapter and "--lora":
        trace = runtime.require_engine(freezing).trace
        new_turns = _new_turns(header, tokenizer) if data.train.dialogue_share else ()
        untrained = untrained_tokens(trace, read, data.train, tokenizer, new_turns) if is_on_tokens else set()
        if adapter and first_state != "learning":
            adapter = _with_tokens(adapter, untrained, monitor)
        elif data.train.dialogue_share and (untrained := untrained - set(adapter.tokens if adapter else ())):
            monitor.warning(
                f"it never learned {len(untrained)} of the special tokens in the data, such as those that end a turn, "
                "and a state cannot teach it them; tune it with --lora first, or give a --template in plain text"
            )
    if first_state == "learned" and (options.from_ or options.lora):
        monitor.note("Its tuned first state stays as it is; --state-tuning would tune that further.")
    origin = header.origin or (str(options.start_path) if freezing else None)
    tuning = origin and ("lora" if adapter else "state" if freezing else "full")
    classifier = classifier_for(data.train, runtime, monitor, header.classifier, tuning)
    return structs.replace(
        header,
        classifier=classifier,
        pooling=pooling_for(header, data.train, monitor),
        system=None if classifier else header.system,
        tokenizer=tokenizer,
        sizes=replace(header.sizes, vocab=max(header.sizes.vocab, tokenizer.vocab_size)),
        adapter=adapter,
        base=header.as_base if adapter and not header.adapter else header.base,
        first_state=first_state,
        has_head=header.has_head or gains_head,
        has_scorer=header.has_scorer or bool(data.train.choices),
        origin=origin,
    )


def pooling_for(header: Header, documents: Documents, monitor: Monitor) -> Pooling | None:
    """A model that learns embeddings keeps its own, or gains the usual one. They are then compared by their cosine."""
    if documents.grouped != MATCHES:
        return header.pooling
    if not (pooling := header.pooling):
        monitor.note("It has no pooling, so a text's embedding is the mean of its hidden states, as a unit vector.")
        return Pooling(max_tokens=header.sizes.context)
    for side, prompt in zip(("anchor", "other text"), pooling.pair_prompts, strict=True):
        if prompt:
            monitor.note(f"Its prompt goes before each {side}: {prompt!r:.200}")
    return structs.replace(pooling, similarity="cosine")


def _with_head(adapter: Adapter | None, runtime: Runtime, monitor: Monitor) -> Adapter | None:
    """A model that came with no head has one that has never learned, so a LoRA must not freeze that."""
    monitor.warning(
        "the model came with no head for tokens, so a new one learns from this data. Its loss starts high, and its "
        "embeddings will change. If you meant to teach it labels or pairs, give --objective classify or embed"
    )
    if not adapter:
        return None
    head = [weight.name for weight in runtime.require_engine("--lora").trace.head_weights]
    return replace(adapter, whole=[*dict.fromkeys(adapter.whole + head)])


def _first_state(header: Header, options: TrainOptions) -> FirstState:
    """A model whose state was learning goes on so, as one with a LoRA does."""
    if options.state_tuning:
        return "learning"
    return "learned" if options.lora and header.first_state == "learning" else header.first_state


def _new_turns(header: Header, tokenizer: Tokenizer) -> Iterable[int]:
    """The turn tokens that it cannot have learned. For a model that chats, that takes no run of its template."""
    return set(tokenizer.control_ids) - set(header.tokenizer.control_ids) if header.knows_turns else tokenizer.chat_ids


def _with_tokens(adapter: Adapter, untrained: set[int], monitor: Monitor) -> Adapter:
    """The new ones come last, so that what the adapter has learned keeps its place."""
    new = sorted(untrained - set(adapter.tokens))
    if (count := len(adapter.tokens) + len(new)) > MAX_TOKENS:
        raise UzaleatError(
            f"the data uses {count:,} special tokens that this model never learned, and LoRA can teach {MAX_TOKENS}; "
            "leave out --lora, and all its weights learn"
        )
    if new:
        monitor.note(f"It never learned {len(new)} of the special tokens in the data, so their rows learn in full.")
    return replace(adapter, tokens=adapter.tokens + new)


def context_for(documents: Documents, longest: int) -> int:
    """A pretrained model's own may be thousands of tokens, and a step's memory grows with it."""
    records = max(dialogue_context(documents), MIN_DIALOGUE_CONTEXT if documents.dialogue_share else 0)
    is_all_records = documents.dialogue_share == 1 or documents.choices or documents.grouped
    return min(longest, max(records, MIN_CONTEXT if is_all_records else TEXT_CONTEXT))
