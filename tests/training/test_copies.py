"""Nothing that is validated on is trained on. The oracle is a set of every run of tokens, or of every record."""

import random
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from uzaleat.data import copies, prepare, store
from uzaleat.options import TrainOptions
from uzaleat.training.plan import datasets


def words(count, seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(count))


def pairs(count, first=0):
    return [{"prompt": words(3, -seed - 1), "answer": words(4, seed)} for seed in range(first, first + count)]


@pytest.fixture
def load(here, heard):
    def load(*paths, masked=False, **options):
        asked = TrainOptions.of(options)
        return datasets.load_training_data(
            datasets.source_of(paths, asked), asked, None, 300, True, heard, masked=masked
        )

    return load


def ids(documents):
    entries = documents.index.between(0, len(documents)).tolist()
    return [tuple(documents.store.read(start + np.arange(length + 1)).tolist()) for start, length, _, _ in entries]


def runs_of(documents, length=32):
    return {tokens[at : at + length] for tokens in ids(documents) for at in range(len(tokens) - length + 1)}


def answers(data, side):
    return {record.messages[-1].content.lower().strip() for record in side.records(data.tokenizer)}


@pytest.mark.parametrize("times", [2, 10])
def test_copies_of_a_record_are_on_one_side(load, jsonl, times):
    rows = pairs(300) * times
    random.Random(0).shuffle(rows)
    data = load(jsonl("a.jsonl", rows))
    train, held = answers(data, data.train), answers(data, data.held_out)
    assert not train & held and len(train | held) == 300 and 3 <= len(held) <= 20
    assert data.copies == 300 * (times - 1)


def test_copies_in_another_file_and_form(load, jsonl):
    rows = pairs(300)
    retyped = [{"system": "Be brief.", "question": r["prompt"].title(), "output": r["answer"] + "\n"} for r in rows]
    data = load(jsonl("a.jsonl", rows), jsonl("b.jsonl", retyped))
    assert answers(data, data.train).isdisjoint(answers(data, data.held_out)) and data.copies == 300


def test_a_choice_with_its_options_in_another_order(load, jsonl):
    orders = [(["yes", "no"], 0), (["no", "yes"], 1)]
    rows = [{"prompt": words(5, n), "options": o, "answer": a} for n in range(300) for o, a in orders]
    data = load(jsonl("a.jsonl", rows), masked=True)
    train, held = ({choice.prompt for choice in side.records(data.tokenizer)} for side in (data.train, data.held_out))
    assert not train & held and len(train | held) == 300


TEXTS = {
    "a book, many times over": [words(3000, 0) * 7],
    "a book in two files": [words(4000, 0), words(500, "preface") + words(4000, 0)],
    "shuffled lines": ["\n".join(words(20, seed) for seed in random.Random(0).choices(range(300), k=900))],
    "a refrain": ["\n".join(words(30, seed) + "\n" + words(12, "refrain") for seed in range(200))],
    "records under one preamble": [f"{words(30, 'preamble')} {words(10, seed)}" for seed in range(400)],
    "records with a word changed": [
        f"{words(1, f'{n} {seed}')} {words(40, seed)}" for n in "abc" for seed in range(150)
    ],
}


@pytest.mark.parametrize("name", TEXTS)
def test_no_passage_is_on_both_sides(load, jsonl, name, monkeypatch):
    monkeypatch.setattr(copies, "BLOCK_TOKENS", 1000)
    monkeypatch.setattr("uzaleat.data.store.CHUNK_ITEMS", 64)
    data = load(jsonl("a.jsonl", [{"text": text} for text in TEXTS[name]]))
    before = data.old_split
    assert runs_of(before.train) & runs_of(before.held_out)
    assert runs_of(data.train).isdisjoint(runs_of(data.held_out))
    assert data.held_out.tokens >= 100 and data.train.tokens > 0.9 * before.train.tokens
    assert runs_of(data.train) <= runs_of(before.train)


def test_data_with_no_copies_has_the_plain_split(load, jsonl, heard):
    for rows in pairs(400), [{"text": words(5000, 0)}]:
        data = load(path := jsonl("a.jsonl", rows))
        corpus = prepare(datasets.source_of(path, TrainOptions()), tokenizer=data.tokenizer)
        train, held = corpus.documents.split(0.03, 16_384)
        assert (data.fingerprint, ids(data.train), ids(data.held_out)) == (corpus.fingerprint, ids(train), ids(held))
        assert not data.duplicate_notes()


def test_a_few_records_many_times_over_are_all_learned(load, jsonl):
    data = load(jsonl("a.jsonl", pairs(5) * 200))
    assert (len(data.train), data.held_out) == (1000, None)
    assert "no part of it can be held out" in data.duplicate_notes()[-1]


def test_records_of_a_holdout_are_not_trained_on(load, jsonl):
    data = load(jsonl("a.jsonl", pairs(200) * 2), holdout=jsonl("b.jsonl", pairs(30, first=190)))
    assert answers(data, data.train) == {row["answer"] for row in pairs(190)} and len(data.held_out) == 30


@pytest.mark.parametrize("max_keys", [1 << 17, 300])
def test_a_holdout_that_was_copied_out_of_a_text(load, monkeypatch, max_keys):
    monkeypatch.setattr(copies, "MAX_RUN_KEYS", max_keys)
    Path("a.txt").write_text(text := words(4000, max_keys))
    Path("b.txt").write_text(text[6000:9000])
    data = load("a.txt", holdout="b.txt")
    assert runs_of(data.train).isdisjoint(runs_of(data.held_out)) and not data.unscored_tokens
    assert data.unlearned_tokens == pytest.approx(data.held_out.tokens, abs=30)


def test_a_holdout_that_is_a_copy_of_the_data_is_refused(load, jsonl):
    with pytest.raises(uzaleat.UzaleatError, match="nothing to train on"):
        load(jsonl("a.jsonl", pairs(50)), holdout=jsonl("b.jsonl", pairs(50)))


def test_copies_are_counted_in_several_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEYS_AT_ONCE", 100)
    keys = np.zeros(5000, store.KEY)
    keys["key"] = np.random.default_rng(0).zipf(1.2, len(keys))
    keys.tofile(tmp_path / "keys")
    assert store.count_copies(tmp_path) == len(keys) - len(set(keys["key"].tolist()))


def test_a_model_that_recites_gets_no_credit_for_it(train, jsonl, heard):
    result = train(jsonl("a.jsonl", pairs(60) * 20), steps=500, hidden=64, context=64, batch=8, monitor=heard)
    unseen = uzaleat.load().evaluate(jsonl("b.jsonl", pairs(60, first=60)))
    assert result.val_bits_per_byte == pytest.approx(unseen.bits_per_byte, rel=0.2)
    assert "1,140 of the records repeat an earlier one" in heard.notes


@pytest.mark.parametrize("holdout", [None, "b.jsonl"])
def test_a_run_that_began_with_copies_on_both_sides_resumes_exactly(train, stop, jsonl, weight_bits, holdout, heard):
    jsonl("b.jsonl", pairs(10))
    options = {"data": jsonl("a.jsonl", pairs(200) * 3), "holdout": holdout}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "separate", lambda train, held_out, *_: (train, held_out))
        train(model="unbroken.uleat", **options)
        stop(2, **options)
    train(monitor=heard, **options)
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("unbroken.uleat")
    train(model="new.uleat", **options)
    assert weight_bits("new.uleat") != weight_bits()
    train(monitor=heard, **options)
    assert "has finished its training" in heard.notes and "other data" not in heard.warnings


def test_a_run_with_copies_resumes_exactly(train, stop, jsonl, weight_bits):
    train(path := jsonl("a.jsonl", pairs(200) * 3), model="unbroken.uleat")
    stop(2, data=path)
    train(path)
    assert weight_bits() == weight_bits("unbroken.uleat")


def test_one_long_record_does_not_push_the_short_ones_out(load, jsonl):
    data = load(jsonl("a.jsonl", [*pairs(100), {"prompt": words(20_000, 0), "answer": "ok"}]))
    assert len(data.old_split.held_out) > 50
    assert (len(data.train), len(data.held_out)) == (90, 11)
    assert data.fingerprint != data.old_split.fingerprint and not data.duplicate_notes()
