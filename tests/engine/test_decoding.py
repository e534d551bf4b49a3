"""Cached decoding against a full forward pass that keeps nothing."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, built_in, engine_of, next_logits, random_batch, random_tokens
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.host_memory import HostBuffer
from uzaleat.engine import Continuation, decode_state, decoder
from uzaleat.engine.head import PICKED
from uzaleat.engine.memory import slot_bytes
from uzaleat.errors import TextTooLongError, UzaleatError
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
    short, long = (
        slot_bytes(engine_of(windowed, CpuBackend(1), context=context), context) for context in (1024, 2**20)
    )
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


def deep(tokens):
    """Its caches take 4 KiB for each token."""
    x = f.reshape(f.embedding(f.param("embed", [VOCAB, 32]), tokens), [-1, 1, 32])
    for _ in range(16):
        x = f.attention(x, x, x)
    return f.reshape(x, [-1, 32]) @ f.param("head", [32, VOCAB])


def test_the_first_tokens_take_little_of_a_long_cache():
    engine = engine_of(deep, CpuBackend(1), context=2**16)  # 32 caches of 8 MiB; a huge page of each is 64 MiB
    loaded, before = engine.decoder, resident_bytes()
    loaded.logits([Continuation(0, 0, TEXT)])
    assert resident_bytes() - before < 16 * 2**20


@pytest.fixture
def small_rooms(monkeypatch):
    monkeypatch.setattr(decode_state, "FIRST_BYTES", 0)
    monkeypatch.setattr(decode_state, "MIN_ROOM", 2)


@pytest.mark.parametrize("engine", FORWARD_PASSES, indirect=True)
def test_growing_caches_give_the_bits_of_whole_ones(engine, monkeypatch, request):
    monkeypatch.setattr(decoder, "PROMPT_TOKENS", 6)
    whole, rng, lengths = decoder_of(engine, 3), np.random.default_rng(0), [0, 0, 0]
    request.getfixturevalue("small_rooms")
    growing = decoder_of(engine, 3)
    assert growing.further_bytes(CONTEXT) > whole.further_bytes(CONTEXT) == 0
    for turn in range(24):
        parts = []
        for slot in rng.permutation(3)[: rng.integers(1, 4)].tolist():
            open_to = [position for position in range(CONTEXT) if whole.can_rewind(slot, position)]
            assert open_to == [position for position in range(CONTEXT) if growing.can_rewind(slot, position)]
            position = rng.choice([open_to[-1]] * 3 + open_to[-3:]).item()
            parts.append(Continuation(slot, position, random_tokens(min(rng.choice([1, 7]), CONTEXT - position), turn)))
            lengths[slot] = position + len(parts[-1].tokens)
        np.testing.assert_array_equal(growing.logits(parts), whole.logits(parts))
    assert min(lengths) > 16


def test_each_slot_takes_memory_for_its_own_text(small_rooms):
    engine = engine_of(deep, CpuBackend(1), context=2**20)
    slots, before = decoder_of(engine, 8), engine.device.bytes
    slots.logits([Continuation(3, 0, random_tokens(200))])
    assert engine.device.bytes - before == (256 - 2) * 4096


def test_layers_that_share_keys_and_values_share_a_cache(backend):
    def sharing(layers):
        def forward(tokens):
            x = kv = f.reshape(f.embedding(f.param("embed", [VOCAB, 32]), tokens), [-1, 2, 16]) * 5
            for _ in range(layers):
                x = f.attention(x, f.rope(kv), kv)
            return f.reshape(x, [-1, 32]) @ f.param("head", [32, VOCAB])

        return engine_of(forward, backend)

    one, three = sharing(1), sharing(3)
    assert one.decoder.further_bytes(1) == three.decoder.further_bytes(1) < 0
    next_logits(three, TEXT[:9])
    assert_same_to_rounding(next_logits(three, TEXT[9:10], 9), full_pass(three, TEXT)[9])


def with_spare(engine, size):
    engine.device.backend.limits = replace(engine.device.backend.limits, memory_bytes=engine.device.bytes + size)


def test_a_text_that_does_not_fit_is_refused_and_another_slot_may_make_room(small_rooms):
    engine, text = engine_of(deep, CpuBackend(1), context=2**20), random_tokens(200)
    slots, expected = decoder_of(engine, 2), full_pass(engine, text)
    with_spare(engine, 280 * 4096)
    slots.logits([Continuation(0, 0, text[:130]), Continuation(1, 0, text[:130])])  # there is no room to double
    with pytest.raises(TextTooLongError, match="the KV cache for 330 tokens takes 1 MiB"):
        slots.logits([Continuation(1, 130, text[130:])])
    assert_same_to_rounding(slots.logits([Continuation(0, 130, text[130:131])])[0], expected[130])
    slots.forget(0)
    assert_same_to_rounding(slots.logits([Continuation(1, 130, text[130:])])[0], expected[-1])


def test_a_decoder_that_is_interrupted_as_it_grows_starts_again(small_rooms, monkeypatch):
    engine = engine_of(every_option, CpuBackend(1))
    next_logits(engine, TEXT[:4])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(HostBuffer, "write_part", lambda *_: 1 / 0)
        next_logits(engine, TEXT[4:], 4)
    assert not engine.decoder.can_rewind(0, 4)
    assert_same_to_rounding(next_logits(engine, TEXT[:3]), full_pass(engine, TEXT)[2])


def test_scoring_takes_memory_for_the_longest_text():
    short, long = (engine_of(windowed, CpuBackend(1), context=context) for context in (1024, 2**20))
    batch = random_batch([100] * 50)
    np.testing.assert_array_equal(*(engine.scorer_for(batch).losses(batch) for engine in (short, long)))
    np.testing.assert_array_equal(*(engine.readout("hidden", batch).of(batch) for engine in (short, long)))
    assert short.device.bytes == long.device.bytes
    with_spare(long, 2**24)
    batch = random_batch([3000, 5])
    assert len(long.scorer_for(batch).losses(batch)) == 3005
    with pytest.raises(TextTooLongError, match="reading up to 524,288 tokens at once takes"):
        long.scorer_for(random_batch([300_000]))


def test_a_model_with_the_longest_context_starts_with_little():
    engine = built_in("llama", CpuBackend(1), context=2**20, kv_heads=3, head_dim=256)  # 12 GiB in a slot
    slots = engine.decoder_with(8)
    assert_same_to_rounding(slots.logits([Continuation(7, 0, TEXT)])[0], full_pass(engine, TEXT)[-1])
    assert engine.device.bytes < 2**28
