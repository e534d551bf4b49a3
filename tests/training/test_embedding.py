"""Runs on matching pairs: which data is that, what resumes, what the user is told, and the command `embed`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.training.test_frozen_base import base as base
from tests.training.test_frozen_base import weights_in
from uzaleat import UzaleatError
from uzaleat.config import Length, TrainConfig
from uzaleat.modelfile.run import Run
from uzaleat.training.verdict import verdict_of

SOUNDS = {"cat": "miaow", "cow": "moo", "dog": "woof", "duck": "quack", "owl": "hoot", "pig": "oink"}
TEXTS = [(f"The {animal} number {n}", f"It says {sound}") for n in range(8) for animal, sound in SOUNDS.items()]


def rows_of(first, second, texts=TEXTS, **more):
    return [{first: one, second: other, **more} for one, other in texts]


PAIRS, QUESTIONS = rows_of("anchor", "positive"), rows_of("question", "answer", [(a, f"{b}, {a}") for a, b in TEXTS])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, notes):
    path, sizes = tmp_path_factory.mktemp("encoder") / "encoder.uleat", {"hidden": 32, "layers": 1, "context": 32}
    uzaleat.train(
        notes, model=path, arch="modernbert", vocab=300, steps=1, threads=1, settings={"dropout": 0.1}, **sizes
    )
    return path


@pytest.fixture(scope="module")
def embedder(encoder):
    (data := encoder.with_name("pairs.jsonl")).write_text("\n".join(map(json.dumps, PAIRS)))
    uzaleat.train(data, from_=encoder, model=(path := encoder.with_name("embedder.uleat")), steps=1, threads=1)
    return path


@pytest.fixture
def tune(jsonl, encoder):
    def tune(rows=PAIRS, held=None, **options):
        usual = {"from_": encoder, "steps": 4, "batch": 6, "threads": 1, "precision": "fp32", "model": "model.uleat"}
        return uzaleat.train(jsonl("rows.jsonl", rows), holdout=held and jsonl("held.jsonl", held), **usual | options)

    return tune


def test_pairs_teach_an_encoder_to_find_the_match_and_the_run_says_so(tune, encoder, heard):
    result = tune(PAIRS[:36], PAIRS[36:], steps=40, lr=0.01, monitor=heard)
    scored = uzaleat.load(monitor=heard).evaluate("held.jsonl", against=encoder)
    assert result.objective == "embed" and "36 matching pairs, 12 held out" in heard.notes and not heard.warnings
    assert scored.against.recall_at_1 < 0.5 and scored.recall_at_1 == result.val_metrics["recall_at_1"] == 1
    assert f"100.0% find their match first among 6 texts, from {scored.against.recall_at_1:.1%}" in result.verdict
    assert scored.loss == pytest.approx(result.val_loss) and "find their match" in uzaleat.report().read_text()


@pytest.mark.parametrize(
    ("losses", "recalls", "kind"),
    [
        ((2, 1, 1.03), (0.3, 0.5, 0.5), "converged"),
        ((2, 1.5, 1), (0.3, 0.4, 0.5), "improving"),
        ((2, 2.5, 3), (0.3, 0.2, 0.1), "worse"),
        ((2, 2, 2), (0.3, 0.3, 0.3), "stalled"),
        ((0.2, 0.1, 0.01), (1, 1, 1), "unvalidated"),
    ],
)
def test_the_verdict_follows_the_held_out_pairs(losses, recalls, kind):
    config = TrainConfig(length=Length("steps", 40), batch=4, lr=1e-3, records="matching pairs")
    run = Run(config, "data", step=40, finished=True, loss=0.0)
    for step, loss, recall in zip((0, 20, 40), losses, recalls, strict=True):
        run.validations.append({"step": step, "loss": loss, "metrics": {"recall_at_1": recall}})
    assert verdict_of(run, 1000).kind == kind


def test_a_run_with_dropout_resumes_to_the_bit(tune, pause, heard):
    whole = tune(QUESTIONS, objective="embed", model="whole.uleat")
    pause(QUESTIONS, objective="embed")
    assert tune(QUESTIONS, monitor=heard).loss == whole.loss
    assert "Resuming" in heard.notes and weights_in("model.uleat") == weights_in("whole.uleat")


@pytest.mark.full
def test_so_does_a_decoders_lora_on_streamed_weights_in_4_bits(tune, pause, base, short_of_memory, heard):
    options = {"from_": base, "lora": 2, "lr": 0.01, "objective": "embed", "steps": 20}
    assert tune(PAIRS[:36], PAIRS[36:], model="resident.uleat", **options).val_loss < 1
    short_of_memory()
    pause(PAIRS[:36], PAIRS[36:], save_every="0.000001s", **options)
    tune(PAIRS[:36], PAIRS[36:], monitor=heard, **options)
    assert "Resuming" in heard.notes and weights_in("model.uleat") == weights_in("resident.uleat")


@pytest.mark.full
@pytest.mark.parametrize("arch", ["modernbert", "gpt", "lstm", "rwkv7"])
def test_any_model_learns_them_from_nothing(train, jsonl, arch):
    data = {"data": jsonl("rows.jsonl", PAIRS[:36]), "holdout": jsonl("held.jsonl", PAIRS[36:])}
    assert train(arch=arch, objective="embed", batch=12, steps=60, hidden=64, **data).val_metrics["recall_at_1"] > 0.9
    assert uzaleat.load().embed(["a", "b c"]).shape == (2, 64)


@pytest.mark.full
def test_each_form_of_the_same_pairs_gives_the_same_weights(tune, embedder):
    texts = [(one, f"{other}, {one}") for one, other in TEXTS]
    forms = [
        rows_of("query", "passage", texts),
        rows_of("question", "answer", texts),
        rows_of("sentence1", "sentence2", texts, label="1E+00") + rows_of("sentence1", "sentence2", label=0),
        [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in texts],
        rows_of("anchor", "positive", texts, negative="No."),
        rows_of("prompt", "chosen", texts, rejected="No."),
    ]
    for number, rows in enumerate(forms):
        assert tune(rows, from_=embedder, model=f"{number}.uleat", steps=1).objective == "embed"
    weights = [weights_in(f"{number}.uleat") for number in range(len(forms))]
    assert weights[0] == weights[1] == weights[2] == weights[3] != weights[4] == weights[5]


@pytest.mark.full
def test_questions_are_pairs_only_to_an_embedding_model(tune, embedder, encoder, jsonl, heard):
    assert tune(QUESTIONS, steps=1, monitor=heard).objective == "masked" and "--objective embed" in heard.warnings
    assert tune(QUESTIONS, from_=embedder, objective="masked", steps=1, model="masked.uleat").objective == "masked"
    assert tune(rows_of("text", "label"), from_=embedder, steps=1, model="labels.uleat").objective == "classify"
    data = jsonl("questions.jsonl", QUESTIONS)
    assert not hasattr(uzaleat.load("masked.uleat").evaluate(data), "mrr")
    assert uzaleat.load(encoder).evaluate(data, against=embedder).pairs == len(QUESTIONS)


@pytest.mark.full
def test_pairs_that_teach_nothing_are_skipped_with_their_lines(embedder, jsonl, heard):
    bad = [{"anchor": "Same", "positive": "Same "}] * 2 + [{"anchor": "a", "positive": "b", "negatives": ["c", "b"]}]
    data = jsonl("rows.jsonl", [*PAIRS[:6], *bad, {"anchor": "a", "positive": "b", "label": False}])
    model = uzaleat.load(embedder, monitor=heard, threads=1)
    assert model.evaluate(data).pairs == 6
    for words in ":7 and 1 more: skipped: its two texts are the same", ":9: skipped: its positive is", ":10: skipped":
        assert words in heard.warnings
    with pytest.raises(UzaleatError, match=r"rows\.jsonl:7: its two texts are the same"):
        model.evaluate(data, strict=True)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "Some text."}], {"objective": "embed"}, "needs matching pairs, such as .* name the columns"),
        (PAIRS, {"batch": 1}, "negatives are the other pairs of its batch, and --batch is 1"),
        (PAIRS, {"settings": {"scale": 0}}, "scale must be above 0"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                (PAIRS[:1], {}, "the data has one pair"),
                ([{"anchor": "a", "positive": "a"}], {}, "No usable record.*:1: skipped: its two texts are the same"),
                (rows_of("text1", "text2", score=3.8), {"objective": "embed"}, ":1: .* the score '3.8' does not say"),
                (PAIRS, {"held": [{"text": "Some text."}]}, r"held\.jsonl has none"),
                ([row | {"positive": "the same"} for row in PAIRS], {}, "every pair has the same positive"),
                (PAIRS, {"objective": "dpo"}, "give --objective embed"),
                (PAIRS, {"from_": None, "arch": "gpt"}, "For embeddings, give --objective embed"),
                (PAIRS, {"context": 2}, "--context must be at least 3"),
            ]
        ),
    ],
)
def test_what_cannot_be_learned_is_refused(tune, rows, options, message):
    with pytest.raises(UzaleatError, match=message):
        tune(rows, **options)
    assert not Path("model.uleat").exists()


@pytest.mark.full
def test_a_batch_of_thousands_stays_within_the_memory_that_was_planned(jsonl, encoder, script):
    texts = [(f"The number {n} is one of very many", f"Yes, {n} is one of them all") for n in range(6000)]
    flags = ["train", f"--from={encoder}", f"--data={jsonl('rows.jsonl', rows_of('anchor', 'positive', texts))}"]
    flags += ["--batch=5000", "--steps=1", "--json"]
    planned = json.loads(script(*flags, "--dry-run").stdout)["peak_mb"]
    assert planned < 200 and "over --memory" not in script(*flags, f"--memory={planned + 10:.0f}M").stderr


@pytest.mark.full
def test_a_cluster_refuses(jsonl, encoder, on_ranks):
    errors = on_ranks(2, fails=True, from_=encoder, data=jsonl("pairs.jsonl", PAIRS))
    assert "--cluster cannot share out a loss over matching pairs; leave it out\n" in errors


def test_a_file_of_texts_becomes_a_file_of_vectors(embedder, here, heard):
    texts = ["A cat", "Caf\u00e9, \u5b57", "A cat"]
    Path("lines.txt").write_text("\r\n".join(texts) + "\r\n\r\n", "utf-8")
    Path("table.csv").write_text("id,body\n" + "".join(f'{n},"{x}"\n' for n, x in enumerate([*texts, ""])), "utf-8")
    expected = (model := uzaleat.load(embedder, monitor=heard, threads=1)).embed(texts)
    assert model.embed_file("lines.txt", "new/lines.jsonl").texts == 3 and not heard.warnings
    rows = [*map(json.loads, Path("new/lines.jsonl").read_text("utf-8").splitlines())]
    assert [row["text"] for row in rows] == texts
    np.testing.assert_array_equal(np.array([row["embedding"] for row in rows], np.float32), expected)
    model.embed_file("table.csv", "table.npy", text_key="body")
    np.testing.assert_array_equal(np.load("table.npy"), expected)
    assert "pass over the skipped records" in heard.warnings
    for out, message in ("table.npy", "exists, and is left"), ("table.csv", "must end in"):
        with pytest.raises(UzaleatError, match=message):
            model.embed_file("lines.txt", out)


@pytest.mark.full
def test_the_commands(embedder, jsonl, script):
    shutil.copy(embedder, "model.uleat")
    expected = uzaleat.load().embed(["A cat", "A dog"])
    lines = [*map(json.loads, script("embed", "A cat", "A dog").stdout.splitlines())]
    assert json.loads(script("embed", "A cat", "A dog", "--json").stdout) == {"embeddings": lines}
    np.testing.assert_array_equal(np.array(lines, np.float32), expected)
    data = jsonl("rows.jsonl", PAIRS)
    assert "Wrote 48 vectors of width 32" in script("embed", "--data", data, "--out", "out.npy").stdout
    assert "Recall@1" in script("eval", "--data", data).stdout and "matching pairs" in script("info").stdout
    for words, message in [([], "give a text"), (["--data", data], "--out"), (["a", "--out", "b.npy"], "--data")]:
        assert message in script("embed", *words, status=2).stderr
    shown = script(
        "train", "--data", data, "--holdout", jsonl("held.jsonl", QUESTIONS), "--steps=2", "--model=model.uleat"
    )
    assert "(recall@1 " in shown.stdout and "embed TEXT" in shown.stdout
