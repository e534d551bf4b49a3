import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers

from tests.data.batches import evaluation_batches, training_batches
from tests.tokenizer.chats import prompt_ids
from uzaleat.batch import UNSCORED
from uzaleat.data import Documents, store
from uzaleat.data.batches import windows
from uzaleat.data.preparing.tokenizing import write_store
from uzaleat.data.shuffling import permutation
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer import Dialogue, Message, Tokenizer

WORDS = 40_000  # more than 16 bits' worth, so that the wide store is used


@pytest.fixture(scope="module")
def numbers():
    """A tokenizer in which the word "7" is the id 7. With no word used twice, a token tells where it came from."""
    vocab = {str(n): n for n in range(WORDS)} | {"user": WORDS, "assistant": WORDS + 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "user"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer.from_json(backend.to_str())


@pytest.fixture
def build(tmp_path, numbers):
    """Documents from sizes in words: a number is a text, a tuple a dialogue. Also their (input, target) pairs."""
    folders = itertools.count()

    def build(sizes):
        counter = map(str, itertools.count())

        def words(count):
            return " ".join(itertools.islice(counter, count))

        records, pairs = [], Counter()
        for size in sizes:
            if isinstance(size, int):
                records.append(words(size))
                pairs.update(itertools.pairwise([numbers.start_id, *map(int, records[-1].split()), numbers.start_id]))
                continue
            records.append(Dialogue(tuple(map(Message, itertools.cycle(["user", "assistant"]), map(words, size)))))
            for answer in records[-1].messages[1::2]:
                pairs.update(itertools.pairwise([WORDS + 1, *map(int, answer.content.split()), numbers.stop_ids[1]]))
        folder = tmp_path / str(next(folders))
        write_store(folder, records, numbers, batch_bytes=200)
        return Documents(store.TokenStore(folder, numbers), store.read_index(folder)), pairs

    return build


def as_if_large(monkeypatch):
    monkeypatch.setattr("uzaleat.data.store.MAX_MAPPED_BYTES", 0)
    monkeypatch.setattr("uzaleat.data.store.CHUNK_ITEMS", 6)
    monkeypatch.setattr(windows, "BLOCK", 3)
    monkeypatch.setattr(windows, "FOUND_TOGETHER", 7)


def one_epoch(batches):
    end, found = batches.epoch + 1, []
    while (before := batches.epoch) < end:
        found.append(next(batches))
        assert before < batches.epoch <= end
    return found


def scored_pairs(batches):
    pairs = (pair for batch in batches for pair in zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True))
    return Counter(pair for pair in pairs if pair[1] != UNSCORED)


def segments(batches):
    return [batch.inputs[a:b].tolist() for batch in batches for a, b in itertools.pairwise(batch.bounds)]


def entries(documents):
    return documents.index.between(0, len(documents)).tolist()


def plain(batch):
    return batch.inputs.tolist(), batch.targets.tolist(), batch.bounds.tolist()


def random_sizes(rng):
    def size():
        return rng.randint(1, rng.choice([3, 12, 70]))

    return [rng.choice([size(), tuple(size() for _ in range(rng.randint(2, 5)))]) for _ in range(rng.randint(1, 20))]


@pytest.mark.parametrize("seed", range(25))
def test_every_target_comes_once_in_rows_that_fit(build, monkeypatch, seed):
    if seed % 5:
        as_if_large(monkeypatch)
    rng = random.Random(seed)
    documents, pairs = build(random_sizes(rng))
    context, rows = rng.choice([1, 7, 16, 64]), rng.choice([1, 3, 8])
    training = training_batches(documents, context, rows, seed, rng.choice([3, 20, 10_000]))
    assert documents.scored == pairs.total()
    for batches in one_epoch(training), one_epoch(training), list(evaluation_batches(documents, context, rows)):
        assert scored_pairs(batches) == pairs
        for batch in batches:
            assert batch.inputs.dtype == batch.targets.dtype == batch.bounds.dtype == np.int32
            assert len(list(batch.split(context))) <= rows
            for a, b in itertools.pairwise(batch.bounds):
                inputs, targets = batch.inputs[a:b], batch.targets[a:b]
                assert 0 < b - a <= context and targets.max() >= 0 and inputs.min() >= 0
                assert ((targets[:-1] == inputs[1:]) | (targets[:-1] == UNSCORED)).all()


@pytest.mark.parametrize("seed", range(25))
def test_unpacked_rows_are_single_windows_with_every_token_a_target(build, seed):
    rng = random.Random(seed)
    documents, _ = build(random_sizes(rng))
    wholes = [store.token_ids(documents.store.read(np.arange(a, a + n + 1))) for a, n, *_ in entries(documents)]
    pairs = Counter(pair for whole in wholes for pair in itertools.pairwise(whole.tolist()))
    context, rows = rng.choice([1, 7, 16, 64]), rng.choice([1, 3, 8])
    training = training_batches(documents, context, rows, seed, rng.choice([1, 3, 10_000]), pack=False)
    for batches in one_epoch(training), one_epoch(training):
        assert scored_pairs(batches) == pairs and pairs.total() == sum(len(batch.targets) for batch in batches)
        assert all(len(batch.bounds) == rows + 1 for batch in batches[:-1]) and len(batches[-1].bounds) <= rows + 1
        assert max(map(len, segments(batches))) <= context


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("shuffle_buffer", [1, 7, 10_000])
def test_any_position_resumes_exactly(build, shuffle_buffer, pack):
    documents, _ = build([100, (5, 3), 4, (40, 2), (3, 30), 9, 2, (2, 2, 2, 2)])
    batches = training_batches(documents, 16, 3, 1, shuffle_buffer, pack=pack)
    history = []
    while batches.epoch < 3:
        history.append((json.dumps(batches.position), batches.epoch, plain(next(batches))))
    for at, (position, epoch, _) in enumerate(history[:-3]):
        resumed = training_batches(documents, 16, 3, 1, shuffle_buffer, json.loads(position), pack)
        assert resumed.epoch == epoch
        assert [plain(next(resumed)) for _ in range(3)] == [batch for *_, batch in history[at : at + 3]]
    with pytest.raises(UzaleatError, match="--context"):
        training_batches(documents, 8, 3, 1, shuffle_buffer, batches.position, pack)
    with pytest.raises(UzaleatError, match="another form"):
        training_batches(documents, 16, 3, 1, shuffle_buffer, batches.position, not pack)


def test_one_long_text_is_shuffled_and_cut_anew_each_epoch(build):
    documents, _ = build([30_000])
    batches = training_batches(documents, 32, 8, 0, shuffle_buffer=50)
    epochs = [one_epoch(batches) for _ in range(4)]
    starts = [[segment[-1] for segment in segments(epoch)] for epoch in epochs]
    assert all(abs(np.corrcoef(order, range(len(order)))[0, 1]) < 0.15 for order in starts)
    assert len({sorted(order)[5] for order in starts}) > 2
    assert sum(len(batch.inputs) < 8 * 32 for batch in epochs[0]) <= 3  # the text's two ends, and the last batch
    assert plain(next(training_batches(documents, 32, 8, 1, shuffle_buffer=50))) != plain(epochs[0][0])


def test_dialogues_that_fit_are_packed_densely_and_never_cut(build):
    rng = random.Random(0)
    sizes = [(rng.randint(1, 20), rng.randint(1, 20)) for _ in range(500)]
    documents, _ = build(sizes)
    lengths = sorted(prompt + answer + 5 for prompt, answer in sizes)
    batches = one_epoch(training_batches(documents, 64, 4, 0))
    assert sorted(map(len, segments(batches))) == lengths
    assert documents.tokens == sum(lengths) > 0.95 * len(batches) * 4 * 64
    assert (documents.length_quantile(0.5), documents.length_quantile(1)) == (lengths[249], lengths[-1])
    assert documents.cut_dialogues(30) == sum(length > 30 for length in lengths)


def test_a_short_answer_sees_the_end_of_its_long_question(build):
    documents, _ = build([(200, 2)])
    (window,) = segments(one_epoch(training_batches(documents, 16, 4, 0)))
    assert window[:11] == list(range(189, 200)) and window[-2:] == [200, 201]


def test_evaluation_windows_are_consecutive(build, numbers):
    found = segments(evaluation_batches(build([9])[0], 4, 2))
    assert found == [[numbers.start_id, 0, 1, 2], [3, 4, 5, 6], [7, 8]]


def test_sample_prompts_and_dialogue_share(build, numbers):
    documents, _ = build([(2, 3, 1, 1), 17])
    assert documents.sample_prompt() == (prompt_ids(numbers, Message("user", "0 1")), True)
    assert (len(documents), documents.dialogue_share) == (2, 0.5)
    assert build([2])[0].sample_prompt() == ([numbers.start_id, 0, 1], False)


@pytest.mark.parametrize("sizes", [[9000], [3000, 5, (4, 4), 6000], [20] * 400, [(9, 9)] * 400, [400] * 40])
def test_a_split_shares_out_every_target(build, sizes):
    documents, pairs = build(sizes)
    train, held = documents.split(0.1, 600)
    held_pairs = scored_pairs(evaluation_batches(held, 32, 8))
    assert scored_pairs(one_epoch(training_batches(train, 32, 8, 0))) + held_pairs == pairs
    assert 550 < held.tokens <= 600 and train.tokens + held.tokens == documents.tokens
    assert scored_pairs(evaluation_batches(documents.split(0.1, 600)[1], 32, 8)) == held_pairs


@pytest.mark.parametrize("sizes", [[2, (3, 1), 1, 200] * 150, [9000, (4, 4), 30, 6000]])
def test_a_large_corpus_is_split_and_packed_as_a_small_one(build, monkeypatch, cache, sizes):
    def outcome():
        train, held = build(sizes)[0].split(0.01, 110)
        figures = [train.length_quantile(0.5), train.cut_dialogues(8), train.dialogue_share]
        return figures, entries(held), list(map(plain, one_epoch(training_batches(train, 64, 16, 0, 100))))

    small = outcome()
    cache.mkdir(parents=True)
    as_if_large(monkeypatch)
    assert outcome() == small


def test_what_is_held_out(build, numbers):
    _, passage = build([1999])[0].split(0.1, 10_000)
    assert segments(evaluation_batches(passage, 1000, 1)) == [list(range(899, 1099))]
    _, passages = build([29_999])[0].split(0.03, 10_000)
    assert [ids[0] // 1000 for ids in segments(evaluation_batches(passages, 333, 1))] == [4, 14, 24]
    _, records = build([19] * 400)[0].split(0.1, 10_000)
    whole = segments(evaluation_batches(records, 1000, 1))
    assert all(len(segment) == 20 and segment[0] == numbers.start_id for segment in whole)
    assert {segment[1] // 1900 for segment in whole} == {0, 1, 2, 3}


@pytest.mark.parametrize("sizes", [[3], [(3, 3)], [(2000, 2000)], [20] * 5])
def test_too_little_data_is_all_trained_on(build, sizes):
    documents, pairs = build(sizes)
    train, held = documents.split(0.1, 10_000)
    assert held is None and scored_pairs(one_epoch(training_batches(train, 64, 8, 0))) == pairs


@pytest.mark.parametrize("count", [2, 3, 16, 17, 1000])
def test_the_parts_of_a_permutation_make_a_whole(count):
    parts = [permutation(count, 0, count // 2, 5), permutation(count, count // 2, count, 5)]
    assert sorted(np.concatenate(parts)) == list(range(count))
