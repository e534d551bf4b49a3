"""Runs on labelled texts: which data is taken so, what is measured, what resumes, and what the user is told."""

import csv
import json
import math
import random
from pathlib import Path

import pytest

import uzaleat
from tests.training.test_frozen_base import base as base
from tests.training.test_frozen_base import weights_in
from uzaleat import UzaleatError
from uzaleat.data import Source, prepare
from uzaleat.data.labels import in_order, label_of, label_warnings
from uzaleat.data.store import LABELLED
from uzaleat.objectives import Classify

MARKUP = "<b>red</b>"
WORDS = {"cat": "animal", "dog": "animal", "tin": "metal", "zinc": "metal", "rose": MARKUP, "ruby": MARKUP}
FILLERS = ["the", "a", "one", "big", "old", "new", "my", "that"]
SIZES = {"hidden": 32, "layers": 1, "vocab": 300, "context": 32}
USUAL = {"threads": 1, "precision": "fp32", "batch": 12, "steps": 6}


def labelled(count, seed=0):
    """Sorted by label, as such data often is."""
    draw = random.Random(seed)
    pairs = (pair for pair in WORDS.items() for _ in range(count // len(WORDS)))
    return [{"text": " ".join([*draw.choices(FILLERS, k=4), word]), "label": label} for word, label in pairs]


ROWS = labelled(240)


def write_csv(path, rows, header=("text", "category")):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *(row.values() for row in rows)])
    return path


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """An encoder from nothing, with no flag for the objective. Tests must not change it."""
    folder = tmp_path_factory.mktemp("classifier")
    wrong = [{"text": f"the {filler} tin", "label": "animal"} for filler in FILLERS[:3]]
    options = SIZES | USUAL | {"steps": 60, "holdout": write_csv(folder / "held.csv", labelled(30, 1) + wrong)}
    result = uzaleat.train(write_csv(folder / "rows.csv", ROWS), model=folder / "c.uleat", arch="modernbert", **options)
    assert (result.objective, result.val_accuracy) == ("classify", pytest.approx(30 / 33))
    assert "90.9% get their label" in result.verdict and "'animal' is taken for 'metal'" in result.verdict
    return folder / "c.uleat"


@pytest.fixture
def tune(jsonl, trained):
    """A decoder."""

    def tune(rows=ROWS, held=None, **options):
        usual = {"from_": trained, "objective": "classify", "holdout": held and jsonl("held.jsonl", held)}
        return uzaleat.train(jsonl("rows.jsonl", rows), **USUAL | usual | {"model": "model.uleat"} | options)

    return tune


def test_the_commands_give_the_label_its_probabilities_and_the_scores(classifier, script):
    result = json.loads(script("classify", "--model", classifier, "my old zinc", "--json").stdout)
    assert result["label"] == "metal" == max(result["probabilities"], key=result["probabilities"].get)
    assert result["probabilities"].keys() == {*WORDS.values()}
    assert sum(result["probabilities"].values()) == pytest.approx(1)


@pytest.mark.full
def test_the_commands_print_for_people_too(classifier, script, tiny_flags):
    Path("texts.txt").write_text("a big cat\n\nthe tin \x1b[2J\n")
    lines = script("classify", "--model", classifier, "--data", "texts.txt").stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["animal", "metal"] and "\x1b" not in lines[1]
    assert "give --data texts.txt" in script("classify", "--model", classifier, "texts.txt").stderr
    assert "put it in quotes: 'a cat'" in script("classify", "--model", classifier, "a", "cat", status=2).stderr
    scores = script("eval", "--model", classifier, "--data", classifier.with_name("held.csv")).stdout
    assert "Macro F1" in scores and "3 of 13" in scores
    assert f"3: {MARKUP}, animal, metal" in script("info", "--model", classifier).stdout
    assert (
        "classify TEXT"
        in script("train", "--arch=bert", "--steps=1", f"--data={write_csv('r.csv', ROWS)}", *tiny_flags).stdout
    )


@pytest.mark.full
def test_eval_has_scikit_learns_figures(classifier, jsonl):
    from sklearn import metrics

    draw, model = random.Random(0), uzaleat.load(classifier)
    rows = [row | {"label": draw.choice([row["label"], "metal"])} for row in labelled(150, 2) if row["label"] != MARKUP]
    rows += [{"text": "the old rose", "label": "animal"}]  # a label that is only predicted counts too
    result, given = model.evaluate(jsonl("rows.jsonl", rows)), model.classify(row["text"] for row in rows)
    true, predicted = [row["label"] for row in rows], [one.label for one in given]
    assert 0.5 < result.accuracy == pytest.approx(metrics.accuracy_score(true, predicted))
    assert result.macro_f1 == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    losses = [-math.log(one.probabilities[label]) for one, label in zip(given, true, strict=True)]
    assert result.loss == pytest.approx(sum(losses) / len(rows), rel=1e-4)
    matrix = metrics.confusion_matrix(true, predicted, labels=["metal", "animal", MARKUP])
    assert result.confusions == [
        {"label": "metal", "predicted": "animal", "count": matrix[0, 1], "texts": matrix[0].sum()},
        {"label": "animal", "predicted": MARKUP, "count": 1, "texts": matrix[1].sum()},
    ]


@pytest.mark.full
def test_a_part_of_sorted_data_is_a_sample_of_all_its_labels(classifier, jsonl):
    runtime, header = uzaleat.model.opened(uzaleat.load(classifier))
    source = Source((str(jsonl("rows.jsonl", ROWS)),), keeps=(LABELLED,))
    documents = prepare(source, tokenizer=header.tokenizer).documents
    result = Classify().evaluate(runtime, header.tokenizer, documents, max_tokens=1)
    assert result.texts < len(ROWS) / 3 and result.majority < 0.5
    lone = [{"text": f"the {number} old tins", "label": f"kind {number}"} for number in range(100)]
    documents = prepare(
        Source((str(jsonl("lone.jsonl", ROWS + lone)),), keeps=(LABELLED,)), tokenizer=header.tokenizer
    ).documents
    _, held = documents.split(0.2, 10_000)
    assert set(held.label_numbers(held.index.between(0, len(held)))) == {0, 1, 2}


@pytest.mark.full
def test_the_report_shows_what_is_confused_with_what_as_text(classifier, jsonl):
    held = jsonl("held.jsonl", [{"text": "a rose", "label": "metal"}, *labelled(6, 3)])
    uzaleat.train(jsonl("rows.jsonl", ROWS), from_=classifier, holdout=held, **USUAL)
    page = uzaleat.report().read_text()
    row = page.partition("What is confused with what")[2]
    assert "metal" in row and "&lt;b&gt;red" in row and "1 of 3" in row and MARKUP not in page


@pytest.mark.parametrize("suffix", [".csv", pytest.param(".jsonl", marks=pytest.mark.full)])
def test_a_labelled_file_is_read_back(classifier, here, suffix):
    texts = ['a "big", old\ncat', "the big old new rose"]
    model, data = uzaleat.load(classifier), write_csv("new.csv", [{1: 7, 2: text} for text in texts], ("id", "review"))
    out, labels = f"out/labels{suffix}", [one.label for one in model.classify(texts)]
    assert model.label_file(data, out) == 2 and len(set(labels)) == 2
    assert [(one["text"], one["label"]) for one in uzaleat.Records(out)] == [*zip(texts, labels, strict=True)]
    with pytest.raises(UzaleatError, match="exists, and is left as it is"):
        model.label_file(data, out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("a"), "is a classifier, so it cannot write"),
        (lambda model: model.chat(), "is a classifier"),
        (lambda model: model.choose("a", ["b", "c"]), "is a classifier, so it cannot choose"),
        (lambda model: model.logits("a"), "is a classifier"),
        (lambda model: model.evaluate("rows.jsonl", answers=True), "is a classifier, so it cannot write"),
        (lambda model: model.export("out.gguf", format="gguf"), "would lack its head"),
        (lambda model: model.classify(" "), "a blank text"),
        (lambda model: model.classify(7), "expected a text"),
        (
            lambda model: model.evaluate("rows.jsonl"),
            "1 text in rows.jsonl has a label that .* lacks: 'metall'; .* 'metal'",
        ),
        pytest.param(lambda model: uzaleat.serve(model.path, port=0), "is a classifier", marks=pytest.mark.full),
    ],
)
def test_what_a_classifier_cannot_do_is_refused(classifier, jsonl, call, message):
    jsonl("rows.jsonl", [{"text": "tin", "label": "metall"}, {"text": "cat", "label": "Animal"}])
    with pytest.raises(UzaleatError, match=message):
        call(uzaleat.load(classifier))


def test_a_file_of_one_label_is_scored(classifier, here):
    result = uzaleat.load(classifier).evaluate(write_csv("cats.csv", [*ROWS[:3], {1: ROWS[90]["text"], 2: "animal"}]))
    assert (result.accuracy, result.macro_f1) == (0.75, pytest.approx(3 / 7))


def test_another_model_says_how_to_become_one(trained, classifier):
    with pytest.raises(UzaleatError, match="only one is a classifier"):
        uzaleat.load(classifier).evaluate(classifier.with_name("held.csv"), against=trained)
    with pytest.raises(UzaleatError, match=r"is no classifier; .* --objective classify"):
        uzaleat.load(trained).classify("a cat")


PAIRS = [{"prompt": "Name one.", "chosen": "Tin.", "rejected": "Wax."}]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"held": [{"text": "an oak", "label": "tree"}]}, "held.jsonl has a label that --data lacks: 'tree'"),
        ([{"text": "Some text."}], {}, "needs labelled texts, such as .* has none; in a table, name the columns"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                (PAIRS, {}, "has pairs, which are for --objective dpo"),
                (ROWS[:40], {}, "has the label 'animal', and a classifier needs two or more"),
                ([row | {"label": n} for n, row in enumerate(ROWS)], {}, "240 texts in .* have 240 labels"),
                ([row | {"label": ["a", "b"]} for row in ROWS], {}, "has none|holds a list"),
                (ROWS, {"held": [{"text": "Some text."}]}, "held.jsonl has none"),
                (ROWS, {"settings": {"label_smoothing": 1}}, "label_smoothing must be"),
            ]
        ),
    ],
)
def test_what_cannot_be_learned_is_refused(tune, rows, options, message):
    with pytest.raises(UzaleatError, match=message):
        tune(rows, **options)
    assert not Path("model.uleat").exists()


def test_labels_are_alike_however_they_were_saved():
    assert [*map(label_of, [" a  b ", "1.0", "-2.00", "1.5", "TRUE", "e\u0301", "a\nb", "a" * 201])] == [
        *("a b", "1", "-2", "1.5", "true", "\xe9", None, None)
    ]
    assert in_order(["b", "10", "-1", "2", "a"]) == ("-1", "2", "10", "a", "b")


ENDINGS = ["It ends in >.", "It ends in l."]
NUMBERED = [row | {"label": number // 20} for number, row in enumerate(ROWS)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("rows", "options", "labels"),
    [
        (NUMBERED, {}, [*map(str, range(12))]),
        ([{"sentence": row["text"], "label": row["label"] == "metal"} for row in ROWS], {}, ["false", "true"]),
        ([{"question": row["text"], "answer": row["label"][-1]} for row in ROWS], {}, [">", "l"]),
        (
            [{"x": row["text"], "y": row["label"][-1]} for row in ROWS],
            {"input_key": "x", "output_key": "y"},
            [">", "l"],
        ),
        ([row | {"label": int(number > 235)} for number, row in enumerate(ROWS)], {}, ["0", "1"]),
        ([{"review": row["text"], "labels": row["label"][-1]} for row in ROWS], {}, [">", "l"]),
        ([{"text": row["text"], "category": f"It ends in {row['label'][-1]}."} for row in ROWS], {}, ENDINGS),
        ([{"text": row["text"], "topic": row["label"][-1]} for row in ROWS], {}, [">", "l"]),
        ([{"text": row["text"], "labels": [1, 2]} for row in ROWS], {}, None),
        ([{"text": row["text"], "category": "words"} for row in ROWS], {}, None),
        (ROWS, {"objective": "masked"}, None),
        ([*ROWS, {"content": "Some text with no label."}], {}, None),
        ([{"question": row["text"], "answer": f"It is {number}."} for number, row in enumerate(ROWS)], {}, None),
    ],
)
def test_an_encoder_classifies_what_is_plainly_labelled(train, jsonl, rows, options, labels):
    result = train(jsonl("rows.jsonl", rows), arch="bert", steps=1, **options)
    assert (result.objective, uzaleat.load().info()["labels"]) == ("classify" if labels else "masked", labels)


@pytest.mark.full
def test_a_decoder_writes_the_label_unless_it_is_told_to_classify(tune, heard):
    assert tune(objective=None, model="writer.uleat", sample_every=0).objective == "next"
    assert tune(steps=80, lr=0.005, monitor=heard).val_accuracy == 1 and not heard.samples
    with pytest.raises(UzaleatError, match="is a classifier, so it cannot write"):
        uzaleat.load().generate("a")


@pytest.mark.full
def test_there_may_be_more_labels_than_tokens(tune):
    rows = [{"text": f"{filler} {number}", "label": number} for number in range(400) for filler in FILLERS[:2]]
    tune(rows, lora=2, batch=700, context=16, steps=2, log="log.jsonl")
    assert json.loads(Path("log.jsonl").read_text().partition("\n")[0])["loss"] == pytest.approx(math.log(400))
    assert len(uzaleat.load().classify("a 7").probabilities) == 400


@pytest.mark.parametrize("options", [{}, pytest.param({"lora": 2}, marks=pytest.mark.full)])
def test_a_run_resumes_to_the_bit_with_no_flag_for_its_objective(tune, stopper, options):
    tune(model="whole.uleat", **options)
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(2), **options)
    assert tune(objective=None, **options).steps == 6
    assert weights_in("model.uleat") == weights_in("whole.uleat")


@pytest.mark.full
def test_a_base_in_4_bits_learns_the_same_if_it_is_streamed(tune, base, short_of_memory, heard):
    options = {"from_": base, "lora": 2, "steps": 60}
    assert tune(model="whole.uleat", **options).val_accuracy == 1
    short_of_memory()
    tune(monitor=heard, **options)
    assert "streams" in heard.notes and weights_in("model.uleat") == weights_in("whole.uleat")
    assert "q4_k" in uzaleat.load().info()["weights"]


@pytest.mark.full
def test_more_training_keeps_the_head_by_label_and_other_data_ends_it(classifier, jsonl, notes, heard):
    before = uzaleat.load(classifier).classify("a cat").probabilities
    more = jsonl("more.jsonl", [*ROWS[:80], *({"text": f"{x} oak", "label": "a tree"} for x in FILLERS)])
    uzaleat.train(more, from_=classifier, lr=1e-9, monitor=heard, **USUAL)
    after = uzaleat.load().classify("a cat").probabilities
    assert after["animal"] / after["metal"] == pytest.approx(before["animal"] / before["metal"], rel=1e-3)
    assert "gains the labels 'a tree'" in heard.notes and f"keeps the labels '{MARKUP}', 'metal'" in heard.notes
    uzaleat.train(jsonl("other.jsonl", NUMBERED), model="model.uleat", lr=1e-9, **USUAL)
    assert uzaleat.load().classify("a cat").probabilities["3"] == pytest.approx(1 / 12, rel=1e-3)
    uzaleat.train(notes, model="model.uleat", monitor=heard, **USUAL)
    assert "stops being a classifier" in heard.warnings and uzaleat.load().info()["labels"] is None


@pytest.mark.full
def test_more_training_takes_a_label_in_another_case_for_its_own(classifier, jsonl):
    uzaleat.train(
        jsonl("more.jsonl", [row | {"label": row["label"].upper()} for row in ROWS]), from_=classifier, **USUAL
    )
    assert uzaleat.load().info()["labels"] == uzaleat.load(classifier).info()["labels"]


def test_two_spellings_of_a_truth_are_warned_of():
    assert "'1', 'true' are learned apart" in label_warnings({"1": 2, "true": 2, "0": 2})[0]
    assert not label_warnings({"1": 2, "false": 2})


@pytest.mark.full
def test_freezing_all_else_trains_the_head_alone(tune, trained):
    tune(freeze="*")
    tuned, own = weights_in("model.uleat"), weights_in(trained)
    assert tuned.items() >= own.items() and any(tuned["weights.classifier:out"])


@pytest.mark.full
def test_a_dry_run_has_the_steps_of_three_epochs_of_32_texts(jsonl, classifier):
    rows = [{"text": f"{row['text']} {number}", "label": row["label"]} for number, row in enumerate(labelled(6000))]
    assert uzaleat.forecast(jsonl("rows.jsonl", rows), from_=classifier).steps == pytest.approx(3 * 5500 / 32, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_cluster_learns_as_one_process_does(tune, trained, on_ranks, ranks):
    alone = tune()
    shared = on_ranks(ranks, from_=trained, data="rows.jsonl", objective="classify", model="shared.uleat", **USUAL)
    assert shared["val_loss"] == pytest.approx(alone.val_loss, rel=1e-4)
