"""The running batch, without HTTP."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import uzaleat
from tests.conftest import TINY
from uzaleat.engine import decode_state, decoder
from uzaleat.errors import TextTooLongError
from uzaleat.generation import batching
from uzaleat.generation.batching import PIECE_TOKENS, SlotBatch
from uzaleat.generation.jobs import Job
from uzaleat.generation.sequence import SequenceState
from uzaleat.model import opened
from uzaleat.options import SamplingOptions
from uzaleat.serving.errors import ApiError

CONTEXT = 320
WINDOWED = """fn forward(tokens) {
    x = reshape(embedding(param("embed", [V, 16], std = 1), tokens), [-1, 2, 8]);
    return matmul(reshape(attention(x, x, x, window = 20), [-1, 16]), param("head", [16, V], std = 1));
}"""


class Witness:
    def __init__(self):
        self.logits = []

    def adjusted(self, logits):
        self.logits.append(logits.copy())
        return logits

    def ends_with(self, token):
        return False


class Bench:
    def __init__(self, path):
        self.model = uzaleat.load(path, threads=2)
        live, self._stored = opened(self.model)
        self.decoder = live.engine.decoder_with(8)
        self.batch = SlotBatch(self.decoder, 8, live.reach)

    def start(self, prompt, max_tokens=12):
        options, witness, news = SamplingOptions(max_tokens=max_tokens, seed=1), Witness(), []
        job = Job(SequenceState(self._stored.tokenizer, prompt, options, 0, [witness]), news.append, threading.Event())
        job.logits, job.news = witness.logits, news
        assert self.batch.admit(job)
        return job

    def finish(self, job=None):
        while self.batch.jobs:
            self.batch.advance()
        return job


@pytest.fixture(scope="module", params=["gpt", "gpt2", "rwkv7"])
def path(request, tmp_path_factory, notes):
    path = tmp_path_factory.mktemp("batching") / "model.uleat"
    uzaleat.train(notes, model=path, arch=request.param, steps=10, sample_every=0, **TINY | {"context": CONTEXT})
    return path


@pytest.fixture
def bench(path):
    return Bench(path)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def test_no_reply_affects_another_by_a_bit(bench):
    prompts = [prompt(length, length) for length in (1, 2, 7, 40, PIECE_TOKENS + 1, 300, 13, 5)]
    alone, together = [bench.finish(bench.start(one, 30)) for one in prompts], []
    for one in prompts:  # they join and leave at different times, and one outgrows the context
        together.append(bench.start(one, 30))
        bench.batch.advance()
    bench.finish()
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_array_equal(one.logits, other.logits)


def test_past_the_context_it_writes_what_generate_does(bench, english):
    text = bench.model.decode(bench.model.encode(english[:2000])[: CONTEXT - 10])
    job = bench.finish(bench.start(bench.model.encode(text), 25))
    assert "".join(job.news[:-1]) == bench.model.generate(text, max_tokens=25, seed=1).text


@pytest.mark.parametrize("length", [20, CONTEXT - 5])
def test_a_preempted_reply_goes_on_as_it_would_have(bench, length):
    alone, job = bench.finish(bench.start(prompt(length), 30)), bench.start(prompt(length), 30)
    while len(job.logits) < 15:
        bench.batch.advance()
    bench.batch.preempt(job)
    for seed in range(8):  # these take every slot
        bench.start(prompt(9, seed + 1))
    bench.finish()
    assert bench.batch.admit(job)
    bench.finish()
    np.testing.assert_allclose(job.logits, alone.logits, atol=1e-4)
    assert job.news == alone.news


def test_short_prompts_and_a_long_one_wait_for_neither(bench):
    long, shorts = bench.start(prompt(CONTEXT - 20), 1), []
    for _ in range(12):
        while len(bench.batch.jobs) < 8:
            shorts.append(bench.start(prompt(PIECE_TOKENS, len(shorts) + 1), 1))
        bench.batch.advance()
        assert shorts[0].logits
    assert long.logits


def test_a_conversation_finds_its_slot_among_others(bench):
    firsts = [bench.start(prompt(20, seed)) for seed in range(5)]
    bench.finish()
    for first in firsts[::-1]:
        longer = first.work.readings[0] + prompt(9)
        job = bench.finish(bench.start(longer))
        assert job.reused_tokens >= len(first.work.readings[0]) - 1
        np.testing.assert_allclose(job.logits[0], bench.model.logits(longer)[-1], atol=1e-4)


def test_a_shared_opening_is_read_once_where_the_state_can_rewind(bench):
    bench.finish(bench.start(prompt(150) + prompt(9, 1)))
    job = bench.finish(bench.start(other := prompt(150) + prompt(9, 2)))
    assert job.reused_tokens == PIECE_TOKENS * (bench.model.info()["arch"] == "gpt2")
    np.testing.assert_allclose(job.logits[0], bench.model.logits(other)[-1], atol=1e-4)


def test_a_window_shares_an_opening_only_while_its_ring_holds_it(tmp_path, notes, monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_TOKENS", 64)
    (plugin := tmp_path / "windowed.gutr").write_text(WINDOWED)
    path = tmp_path / "model.uleat"
    uzaleat.train(notes, model=path, plugin=plugin, steps=2, sample_every=0, **TINY | {"context": CONTEXT})
    for rest, reused in [(9, PIECE_TOKENS), (60, 0)]:
        bench = Bench(path)
        bench.finish(bench.start(prompt(150) + prompt(rest, 1)))
        job = bench.finish(bench.start(other := prompt(150) + prompt(9, 2)))
        assert job.reused_tokens == reused
        np.testing.assert_allclose(job.logits[0], bench.model.logits(other)[-1], atol=1e-4)


def test_a_prompt_that_was_left_half_read_can_be_sent_again(bench, monkeypatch):
    monkeypatch.setattr(batching, "READ_BETWEEN_STEPS", 1)
    longer = bench.finish(bench.start(prompt(20))).work.readings[0] + prompt(250)
    left = bench.start(longer)
    bench.batch.advance()
    left.abandoned.set()
    bench.finish()
    job = bench.finish(bench.start(longer))
    np.testing.assert_allclose(job.logits[0], bench.model.logits(longer)[-1], atol=1e-4)


def test_an_abandoned_reply_ends_at_once_and_a_failure_spares_the_next(bench, monkeypatch):
    gone, failing = bench.start(prompt(5), 1000), bench.start(prompt(6, 1))
    bench.batch.advance()
    gone.abandoned.set()
    with monkeypatch.context() as patch:
        patch.setattr(bench.decoder, "logits", lambda parts: 1 / 0)
        bench.batch.advance()
    assert (len(gone.logits), gone.news[-1], type(failing.news[-1])) == (1, None, ZeroDivisionError)
    np.testing.assert_array_equal(bench.finish(bench.start(prompt(6, 1))).logits[0], failing.logits[0])


@pytest.mark.parametrize("path", ["gpt2"], indirect=True)
def test_a_text_too_long_for_the_memory_ends_only_its_own_reply(path, monkeypatch):
    expected = (roomy := Bench(path)).finish(roomy.start(prompt(9), 30))
    monkeypatch.setattr(decode_state, "FIRST_BYTES", 0)
    monkeypatch.setattr(decode_state, "MIN_ROOM", 2)
    bench = Bench(path)
    device = opened(bench.model)[0].engine.device
    spare = bench.decoder.further_bytes(40)  # 320 tokens in all, less what moving a cache takes
    device.backend.limits = replace(device.backend.limits, memory_bytes=device.bytes + spare)

    short, long = bench.start(prompt(9), 30), bench.start(prompt(300, 1))
    bench.finish()
    np.testing.assert_array_equal(short.logits, expected.logits)
    assert isinstance(long.news[-1], TextTooLongError) and ApiError.of_failure(long.news[-1]).status == 400
    for seed in range(2, 5):  # each fits only in the room of the last, whose slot is idle
        assert bench.finish(bench.start(prompt(140, seed))).news[-1] is None
