import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers

from tests.data.batches import (
    choice_batches,
    choice_evaluation_batches,
    masked_batches,
    masked_evaluation_batches,
    training_batches,
)
from tests.data.test_packing import as_if_large, one_epoch, plain
from uzaleat.batch import UNSCORED
from uzaleat.data import Choice, Documents, Source, prepare, record_json, store
from uzaleat.data.preparing.tokenizing import write_store
from uzaleat.errors import UzaleatError
from uzaleat.objectives.choice import encode_choice
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.dialogue import exchange

WORDS = 20_000
START, END, UNKNOWN, MASK = range(WORDS, WORDS + 4)


@pytest.fixture(scope="module")
def base():
    """The word "7" is the id 7. It has no chat template and no mask token."""
    vocab = {str(n): n for n in range(WORDS)} | {"<s>": START, "</s>": END, "?": UNKNOWN}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<s>", "</s>", "?"])
    stored = {"tokenizer": backend.to_str(), "chat_template": "", "start_id": START, "end_id": END, "stop_ids": [END]}
    return Tokenizer.from_dict(stored)


@pytest.fixture(scope="module")
def encoder(base):
    return base.with_mask()


@pytest.fixture
def stored(tmp_path, encoder, cache):
    cache.mkdir(parents=True)
    folders = (tmp_path / str(number) for number in itertools.count())

    def stored(records, tokenizer=encoder):
        write_store(folder := next(folders), records, tokenizer, batch_bytes=200)
        return Documents(store.TokenStore(folder, tokenizer), store.read_index(folder))

    return stored


def texts(sizes):
    """No word comes twice, so a token tells where it came from."""
    words = map(str, itertools.count())
    return [" ".join(itertools.islice(words, size)) for size in sizes]


def ids_of(text):
    return list(map(int, text.split()))


def everything(documents):
    return store.token_ids(documents.store.read(np.arange(documents.tokens + len(documents)))).tolist()


def segments(batches):
    """The inputs and targets of each."""
    return [(b.inputs[i:j], b.targets[i:j]) for b in batches for i, j in itertools.pairwise(b.bounds)]


def windows(batches):
    """The true text of each segment."""
    found = [np.where(targets == UNSCORED, inputs, targets).tolist() for inputs, targets in segments(batches)]
    assert all(ids[0] == START and ids[-1] == END and len(ids) > 2 for ids in found)
    return [ids[1:-1] for ids in found]


def options_of(inputs, targets):
    """The prompt, the options, and the right one's number."""
    markers = np.flatnonzero(inputs == MASK)
    assert (inputs[0], inputs[-1]) == (START, END) and np.flatnonzero(targets != UNSCORED).tolist() == markers.tolist()
    assert sorted(targets[markers]) == [0] * (len(markers) - 1) + [1]
    prompt, *options = (part[1:].tolist() for part in np.split(inputs[:-1], markers))
    return prompt, options, int(targets[markers].argmax())


def random_choices(rng, count):
    words = iter(texts(rng.randint(1, 9) for _ in range(7 * count)))
    sizes = [rng.randint(2, 6) for _ in range(count)]
    return [Choice(next(words), tuple(itertools.islice(words, size)), rng.randrange(size)) for size in sizes]


def test_how_each_record_is_stored(stored, base, encoder, tokenizer):
    dialogue, choice = exchange("3", "4 5"), Choice("6", ("7", "8 9"), 1)
    documents = stored(["1 2", dialogue, choice])
    assert everything(documents) == [START, 1, 2, END, START, 3, 4, 5, END, START, 6, MASK, 7, MASK, 8, 9, END]
    assert (documents.choices, documents.dialogue_share, documents.length_quantile(1)) == (1, 0, 8)
    assert list(documents.records(encoder))[2] == choice
    assert everything(stored([choice], base)) == [START, 6, 8, 9, END]

    masked = tokenizer.with_mask()
    assert list(stored([dialogue], masked).records(masked)) == ["3\n\n4 5"]
    for_decoder = stored([choice], tokenizer)
    assert list(for_decoder.records(tokenizer)) == [exchange("6", "8 9")]
    assert for_decoder.choices == 0


@pytest.mark.parametrize("seed", range(12))
def test_every_token_of_text_comes_once_in_rows_that_fit(stored, encoder, monkeypatch, seed):
    if seed % 2:
        as_if_large(monkeypatch)
    rng = random.Random(seed)
    sizes = [1, *(rng.randint(0, rng.choice([3, 14, 70])) for _ in range(rng.randint(0, 20)))]
    records = [*texts(sizes), *random_choices(rng, seed % 3 * 4)]
    rng.shuffle(records)
    documents, context, rows = stored(records), rng.choice([3, 7, 16, 64]), rng.choice([1, 3, 8])
    training = masked_batches(documents, encoder, 0.15, context, rows, seed, rng.choice([1, 20, 10_000]), None)
    evaluation = list(masked_evaluation_batches(documents, encoder, 0.15, context, rows))
    for batches in one_epoch(training), one_epoch(training), evaluation:
        found = windows(batches)
        assert sorted(itertools.chain(*found)) == list(range(sum(sizes)))
        assert all(ids == list(range(ids[0], ids[-1] + 1)) and len(ids) <= context - 2 for ids in found)
        assert all(ids_of(text) in found for text in texts(sizes) if 0 < len(text.split()) <= context - 2)
        for batch in batches:
            assert batch.inputs.dtype == batch.targets.dtype == batch.bounds.dtype == np.int32
            assert batch.scored and batch.targets.max() < WORDS and len(list(batch.split(context))) <= rows


@pytest.mark.parametrize("sizes", [[9000], [3000, 5, 6000], [20] * 400])
def test_a_split_shares_out_every_token_of_text(stored, encoder, sizes):
    parts = stored(texts(sizes)).split(0.1, 600)
    found = (ids for part in parts for ids in windows(masked_evaluation_batches(part, encoder, 0.3, 32, 8)))
    assert sorted(itertools.chain(*found)) == list(range(sum(sizes)))


def test_what_is_hidden_and_what_stands_in(stored, encoder):
    documents = stored([text + " ?" for text in texts([100] * 200)])
    training = masked_batches(documents, encoder, 0.3, 64, 50, 0, 10_000, None)
    evaluations = [list(masked_evaluation_batches(documents, encoder, 0.3, 64, rows)) for rows in (50, 7)]

    def stand_ins(batches):
        pairs = (zip(targets.tolist(), inputs.tolist(), strict=True) for inputs, targets in segments(batches))
        return {true: shown for true, shown in itertools.chain(*pairs) if true != UNSCORED}

    first, second, held, held_again = map(stand_ins, [one_epoch(training), one_epoch(training), *evaluations])
    for hidden in first, second, held:
        assert len(hidden) / WORDS == pytest.approx(0.3, abs=0.012) and max(hidden) < WORDS
    assert len(first.keys() & second.keys()) / WORDS == pytest.approx(0.3**2, abs=0.01)
    swapped = [shown for true, shown in first.items() if shown not in (true, MASK)]
    shares = np.array([[*first.values()].count(MASK), len(swapped)]) / len(first)
    assert shares == pytest.approx([0.8, 0.1], abs=0.015)
    assert max(swapped) < WORDS and len(set(swapped)) > 0.9 * len(swapped)
    assert held == held_again and set(held.values()) == {MASK}


@pytest.mark.parametrize("seed", range(6))
def test_every_choice_comes_once_and_whole(stored, encoder, monkeypatch, seed):
    if seed % 2:
        as_if_large(monkeypatch)
    rng = random.Random(seed)
    choices = random_choices(rng, rng.randint(1, 40))
    documents = stored([record for choice in choices for record in (choice, *["1 2"] * rng.choice([0, 0, 9]))])
    expected = [(ids_of(one.prompt), list(map(ids_of, one.options)), one.answer) for one in choices]
    assert [options_of(*one) for one in segments(choice_evaluation_batches(documents, encoder, 99, 3))] == expected

    def in_any_order(found):
        return sorted((prompt, sorted(options), options[answer]) for prompt, options, answer in found)

    training = choice_batches(documents, encoder, 99, 3, seed, rng.choice([1, 7, 10_000]), None)
    for batches in one_epoch(training), one_epoch(training):
        assert in_any_order(options_of(*one) for one in segments(batches)) == in_any_order(expected)
        assert all(len(batch.bounds) == 4 for batch in batches[:-1])
        assert batches[0].inputs.dtype == batches[0].targets.dtype == batches[0].bounds.dtype == np.int32


def test_an_options_place_teaches_nothing(stored, encoder):
    batches = choice_batches(stored([Choice(p, ("1", "2", "3"), 0) for p in texts([1] * 600)]), encoder, 9, 600, 0)
    found = [sorted(options_of(*one) for one in segments([next(batches)])) for _ in range(2)]
    orders = Counter(str(options) for _, options, _ in found[0])
    assert len(orders) == 6 and min(orders.values()) > 70
    assert 70 < sum(one == other for one, other in zip(*found, strict=True)) < 130


@pytest.mark.parametrize("context", range(5, 37, 2))
def test_a_long_choice_loses_tokens_from_its_longest_parts(encoder, context):
    for sizes in [12, 2, 9, 7], [1, 12, 12, 0]:
        prompt, *options = texts(sizes)
        ids, markers, was_cut = encode_choice(encoder, prompt, options, context)
        assert len(ids) <= context and was_cut == (sum(sizes) + 5 > context)
        most = max(n for n in range(13) if sum(min(size, n) for size in sizes) + 5 <= context)
        kept = [i for option in options for i in (MASK, *ids_of(option)[:most])]
        room = min(context - 2 - len(kept), sizes[0])
        assert ids == [START, *ids_of(prompt)[sizes[0] - room :], *kept, END]
        assert markers == [at for at, i in enumerate(ids) if i == MASK]


@pytest.mark.parametrize("context", [5, 40, 100_000])
def test_choose_sees_the_ids_of_training(write, prose, context):
    choices = [Choice(prose(size, 1), (prose(size, 2), "<|mask|>", " é\n"), 1) for size in (1, 20, 3000)]
    corpus = prepare(Source((write("a.jsonl", [*map(record_json, choices)]),)), tokenizer=None, vocab=280, masked=True)
    assert corpus.tokenizer.vocab_size == 280
    found = segments(choice_evaluation_batches(corpus.documents, corpus.tokenizer, context, 2))
    for choice, (inputs, targets) in zip(choices, found, strict=True):
        ids, markers, _ = encode_choice(corpus.tokenizer, choice.prompt, choice.options, context)
        assert (ids, markers) == (inputs.tolist(), np.flatnonzero(targets != UNSCORED).tolist())


def test_the_cache_keeps_an_encoders_tokens_apart(write, tokenizer):
    source = Source((write("a.jsonl", [{"prompt": "a cat", "options": ["the dog", "a mat"], "answer": 0}]),))
    counts = [prepare(source, tokenizer=tokenizer, masked=masked).documents.choices for masked in (False, True) * 2]
    assert counts == [0, 1, 0, 1]


@pytest.mark.parametrize("shuffle_buffer", [1, 7, 10_000])
@pytest.mark.parametrize(("kind", "share"), [(masked_batches, [0.3]), (choice_batches, [])])
def test_any_position_resumes_exactly(stored, encoder, kind, share, shuffle_buffer):
    documents = stored([*texts([60, 3, 14, 15, 1]), *random_choices(random.Random(0), 11)])
    batches = kind(documents, encoder, *share, 16, 3, 1, shuffle_buffer, None)
    history = []
    while batches.epoch < 3:
        history.append((json.dumps(batches.position), batches.epoch, plain(next(batches))))
    for at, (position, epoch, _) in enumerate(history[:-3]):
        resumed = kind(documents, encoder, *share, 16, 3, 1, shuffle_buffer, json.loads(position))
        assert resumed.epoch == epoch
        assert [plain(next(resumed)) for _ in range(3)] == [batch for *_, batch in history[at : at + 3]]
    for pack in True, False:
        with pytest.raises(UzaleatError, match="another form"):
            training_batches(documents, 16, 3, 1, shuffle_buffer, batches.position, pack)


def test_what_cannot_be_done_is_refused_at_once(stored, base, encoder):
    text, choices = stored(["1 2"]), stored([Choice("1", ("2", "3"), 0), Choice("1", ("2",) * 5, 0)])
    refusals = {
        "no text": lambda: masked_batches(choices, encoder, 0.3, 16, 1, 0),
        "at least 3, not 2": lambda: masked_batches(text, encoder, 0.3, 2, 1, 0),
        "with a mask token": lambda: masked_batches(text, base, 0.3, 16, 1, 0),
        "no choices": lambda: choice_batches(text, encoder, 16, 1, 0),
        "5 options needs a context of 7": lambda: choice_batches(choices, encoder, 6, 1, 0),
        "2 options needs a context of 4": lambda: encode_choice(encoder, "1", ["2", "3"], 3),
        "2 to 32 options, not 1": lambda: encode_choice(encoder, "1", ["2"], 99),
        "2 to 32 options, not 33": lambda: encode_choice(encoder, "1", ["2"] * 33, 99),
        "has none": lambda: encode_choice(base, "1", ["2", "3"], 99),
    }
    for reason, action in refusals.items():
        with pytest.raises(UzaleatError, match=reason):
            action()
