"""Cached decoding against a full forward pass that keeps nothing."""

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, built_in, engine_of, next_logits, random_tokens
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Continuation, decoder
from uzaleat.engine.head import PICKED
from uzaleat.engine.memory import slot_bytes
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.system.memory import resident_bytes

TEXT, OTHER = random_tokens(CONTEXT, seed=1), random_tokens(CONTEXT, seed=2)


def windowed(tokens):
    x = f.reshape(f.embedding(f.param("embed", [VOCAB, 32]), tokens), [-1, 8, 4]) * 5
    q, k, v = f.split(x, [4, 2, 2], axis=1)
    mixed = f.attention(f.rope(q), f.rope(k), v, window=5)
    return f.reshape(f.dropout(mixed, 0.5), [-1, 16]) @ f.param("head", [16, VOCAB])


def every_option(tokens):
    """Its caches have three sizes."""
    x = f.reshape(f.embedding(f.param("embed", [VOCAB, 96]), tokens), [-1, 4, 24]) * 5
    options = {"softcap": 2, "slopes": f.exp(-f.arange(4)), "sinks": f.param("sinks", [4])}
    mixed = [f.attention(x, x[:, :2], x[:, 2:, :16], window=window, **options) for window in (11, 3, 0)]
    return f.reshape(f.concat(mixed), [-1, 192]) @ f.param("head", [192, VOCAB])


FORWARD_PASSES = {"windowed": windowed, "every option": every_option}


@pytest.fixture(params=["gpt", "gpt2", *FORWARD_PASSES])
def engine(request, backend):
    forward = FORWARD_PASSES.get(request.param)
    return engine_of(forward, backend) if forward else built_in(request.param, backend)


def full_pass(engine, tokens):
    """The logits after each token."""
    counts = {TOKENS: len(tokens), PICKED: len(tokens), SEGMENTS: 1}
    feeds = {"tokens": tokens, "picks": np.arange(len(tokens)), "segments": np.array([[0, len(tokens), 0, 0]])}
    return engine.device.load([engine.trace.for_inference()], [], counts).run(feeds, counts)[0]


def decoder_of(engine, slots):
    return decoder.Decoder(engine.device, engine.trace, engine.context, slots)


def test_token_by_token(engine):
    decoded = [next_logits(engine, TEXT[i : i + 1], i) for i in range(CONTEXT)]
    assert_same_to_rounding(decoded, full_pass(engine, TEXT))


def test_a_prompt_of_several_pieces(engine, monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_TOKENS", 8)
    decoded = [next_logits(engine, TEXT[:19]), next_logits(engine, TEXT[19:35], 19), next_logits(engine, TEXT[35:], 35)]
    assert_same_to_rounding(decoded, full_pass(engine, TEXT)[[18, 34, -1]])


@pytest.mark.parametrize("engine", ["gpt2", "windowed"], indirect=True)  # what `shift` keeps cannot be rewound
def test_a_rewound_slot_forgets_what_came_later(engine):
    next_logits(engine, TEXT)
    assert_same_to_rounding(next_logits(engine, OTHER[:3], 10), full_pass(engine, np.r_[TEXT[:10], OTHER[:3]])[-1])
    assert_same_to_rounding(next_logits(engine, OTHER[:2]), full_pass(engine, OTHER[:2])[-1])


def test_several_slots_at_once(engine):
    slots, text, other = decoder_of(engine, 3), full_pass(engine, TEXT), full_pass(engine, OTHER)
    prompts = [Continuation(2, 0, TEXT[:30]), Continuation(0, 0, OTHER[:25]), Continuation(1, 0, TEXT[:1])]
    assert_same_to_rounding(slots.logits(prompts), [text[29], other[24], text[0]])
    sequels = [Continuation(0, 25, OTHER[25:26]), Continuation(2, 30, TEXT[30:])]
    assert_same_to_rounding(slots.logits(sequels), [other[25], text[-1]])


@pytest.mark.parametrize("engine", FORWARD_PASSES, indirect=True)
def test_a_ring_rewinds_a_piece_and_never_to_what_it_lost(engine, monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_TOKENS", 6)
    slots, rng = decoder_of(engine, 2), np.random.default_rng(0)
    texts, refused = [TEXT[:0], TEXT[:0]], 0
    for turn in range(40):
        for slot, text in enumerate(texts):
            open_to = [position for position in range(CONTEXT) if slots.can_rewind(slot, position)]
            refused += len(open_to) < min(len(text) + 1, CONTEXT)
            position = rng.choice([open_to[0], *open_to[1:2] * 3, open_to[-1]])  # mostly as far back as it can
            new = random_tokens(min(rng.choice([1, 2, 15]), CONTEXT - position), seed=2 * turn + slot)
            texts[slot] = np.r_[text[:position], new]
            found = slots.logits([Continuation(slot, position, new)])[0]
            assert_same_to_rounding(found, full_pass(engine, texts[slot])[-1])
    assert refused

    slots.logits([Continuation(0, 0, TEXT[:30]), Continuation(1, 0, TEXT[:8])])
    assert [position for position in range(CONTEXT) if slots.can_rewind(0, position)] == [0, *range(24, 31)]
    assert [position for position in range(CONTEXT) if slots.can_rewind(1, position)] == [*range(9)]
    with pytest.raises(UzaleatError, match="slot 0 has read 30 tokens, and cannot go on from 23"):
        slots.logits([Continuation(0, 23, TEXT[:1])])


def test_a_windows_cache_does_not_grow_with_the_context():
    short, long = (slot_bytes(engine_of(windowed, CpuBackend(1), context=context)) for context in (1024, 2**20))
    assert short == long


def test_two_decoders_keep_their_own_state(backend):
    engine = built_in("gpt", backend)
    next_logits(engine, TEXT[:9])
    decoder_of(engine, 1).logits([Continuation(0, 0, OTHER)])
    assert_same_to_rounding(next_logits(engine, TEXT[9:10], 9), full_pass(engine, TEXT)[9])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Continuation(1, 0, TEXT[:0]), "at least one token"),
        (Continuation(1, 1, TEXT), "41 tokens from position 1 do not fit a context of 41"),
        (Continuation(1, -1, TEXT[:1]), "do not fit"),
        (Continuation(0, 0, TEXT[:1]), "its own slot"),
        (Continuation(2, 0, TEXT[:1]), "its own slot, from 0 to 1"),
        (Continuation(1, 0, np.array([VOCAB], np.int32)), "outside its table"),
    ],
)
def test_a_bad_continuation_is_refused(backend, second, message):
    with pytest.raises(UzaleatError, match=message):
        decoder_of(engine_of(windowed, backend), 2).logits([Continuation(0, 0, TEXT[:3]), second])


def test_the_first_tokens_take_little_of_a_long_cache():
    def deep(tokens):
        x = f.reshape(f.embedding(f.param("embed", [VOCAB, 32]), tokens), [-1, 1, 32])
        for _ in range(16):
            x = f.attention(x, x, x)
        return f.reshape(x, [-1, 32]) @ f.param("head", [32, VOCAB])

    engine = engine_of(deep, CpuBackend(1), context=2**16)  # 32 caches of 8 MiB; a huge page of each is 64 MiB
    loaded, before = engine.decoder, resident_bytes()
    loaded.logits([Continuation(0, 0, TEXT)])
    assert resident_bytes() - before < 16 * 2**20
