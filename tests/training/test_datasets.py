"""The tokenizer's file, held-out data, and data that is hardly there."""

import shutil
from pathlib import Path

import pytest
import tokenizers

import uzaleat
from uzaleat.corpora import source_of
from uzaleat.options import TrainOptions
from uzaleat.training.plan.datasets import load_training_data


def test_a_tokenizer_is_written_and_then_loaded(train, other_notes, heard):
    train(tokenizer="words.json", monitor=heard)
    assert "Wrote the tokenizer to words.json" in heard.notes
    assert tokenizers.Tokenizer.from_file("words.json").get_vocab_size() == 300
    train(other_notes, tokenizer="words.json", model="other.uleat", vocab=None)
    train(other_notes, tokenizer="copy.json", model="other.uleat")
    assert Path("copy.json").read_bytes() == Path("words.json").read_bytes()


def test_a_tokenizer_that_does_not_fit_is_refused(train, other_notes):
    train()
    train(other_notes, tokenizer="other.json", model="other.uleat")
    with pytest.raises(uzaleat.UzaleatError, match=r"other\.json is not the tokenizer of model\.uleat"):
        train(tokenizer="other.json")
    with pytest.raises(uzaleat.UzaleatError, match=r"--vocab is 280, but other\.json has 300"):
        train(tokenizer="other.json", model="new.uleat", vocab=280)


@pytest.mark.parametrize("tokenizer", [None, "words.json"])
def test_the_same_command_resumes_when_the_data_did_not_fill_the_vocabulary(train, stop, runs, tokenizer):
    stop(2, vocab=5000, tokenizer=tokenizer)
    train(vocab=5000, tokenizer=tokenizer)
    assert uzaleat.load().info()["sizes"]["vocab"] < 5000
    assert [run["step"] for run in runs()] == [5]


def test_a_model_and_tokenizer_kept_among_the_data_do_not_change_it(train, stop, notes, runs):
    shutil.copy(notes, ".")
    stop(2, data=".", tokenizer="words.json")
    train(".", tokenizer="words.json")
    assert [run["step"] for run in runs()] == [5]


def test_validation_on_a_holdout_is_its_evaluation(train, other_notes):
    result = train(holdout=other_notes, precision="fp32")
    scores = uzaleat.load().evaluate(other_notes)
    assert (result.val_loss, result.val_bits_per_byte) == pytest.approx((scores.loss, scores.bits_per_byte))


def test_a_holdout_inside_the_data_folder_is_not_trained_on(train, notes, other_notes, weight_bits):
    train(notes, holdout=other_notes, model="apart.uleat")
    train(notes.parent, holdout=other_notes)
    assert weight_bits() == weight_bits("apart.uleat")


def test_a_bad_file_beside_a_holdout_is_still_only_skipped(train, notes, other_notes, heard):
    shutil.copytree(notes.parent, "data")
    Path("data/broken.parquet").write_text("no table")
    assert train("data", holdout=Path("data", other_notes.name), monitor=heard).steps == 5
    assert "broken.parquet" in heard.warnings


def test_another_holdout_on_resuming_is_announced_and_recorded(train, stop, other_notes, heard, runs):
    Path("later.txt").write_text(other_notes.read_text()[:2000])
    stop(2, holdout=other_notes)
    result = train(holdout="later.txt", monitor=heard)
    assert "The held-out data changes to later.txt" in heard.notes
    assert "--holdout later.txt" in result.command and other_notes.name not in result.command
    assert [run["step"] for run in runs()] == [5]


def test_the_same_holdout_on_resuming_is_no_change(train, stop, other_notes, heard):
    stop(2, holdout=other_notes)
    train(holdout=shutil.copy(other_notes, "moved.txt"), monitor=heard)
    assert "Resuming" in heard.notes and "changes" not in heard.notes


def test_a_holdout_cannot_be_all_of_the_data(train, notes):
    with pytest.raises(uzaleat.UzaleatError, match="nothing to train on"):
        train(holdout=notes)


def test_a_single_row_is_learned_with_no_validation(jsonl, heard):
    data = jsonl("one.jsonl", [{"prompt": "Who?", "answer": "Кот."}])
    result = uzaleat.train(data, steps=40, monitor=heard)
    assert result.val_loss is result.val_bits_per_byte is None
    assert "validation is off" in heard.notes
    assert "too little data" in heard.warnings
    assert uzaleat.load().chat(temperature=0).reply("Who?").finish().text == "Кот."


def test_skipped_and_cut_records_are_counted(train, jsonl, heard):
    train(
        jsonl("rows.jsonl", [{"prompt": " ".join(map(str, range(99))), "answer": "x"}, {"prompt": "?"}]), monitor=heard
    )
    assert "rows.jsonl:2: skipped" in heard.warnings
    assert "1 of 1 sequences are longer than the context" in heard.notes


def test_a_prompt_in_a_script_that_the_data_never_had(train):
    Path("few.txt").write_text("ab ab ab\n")
    train("few.txt", vocab=5000, tokenizer="words.json")
    model = uzaleat.load()
    assert model.info()["sizes"]["vocab"] == tokenizers.Tokenizer.from_file("words.json").get_vocab_size() == 261
    assert model.generate("猫 🙂", max_tokens=50, temperature=5.0, seed=0).text


def test_without_writes_a_missing_tokenizer_stays_missing(here, notes, heard):
    options = TrainOptions.of({"tokenizer": "words.json"})
    data = load_training_data(source_of(notes, options), options, None, 300, True, heard, writes=False)
    assert (data.tokenizer.vocab_size, list(here.iterdir())) == (300, []) and "words.json" not in heard.notes


def test_it_shows_how_it_read_the_data(train, jsonl, heard):
    rows = [{"question": f"{n} and one?", "answer": f"{n + 1}.", "source": "me"} for n in range(5)]
    jsonl("sums.jsonl", [*rows, {"question": "?"}])
    for model in "first.uleat", "cached.uleat":
        heard.notes = ""
        train("sums.jsonl", model=model, monitor=heard)
        assert heard.notes.splitlines()[:8] == [
            "sums.jsonl (json, prompt and answer (question, answer)): 5 read, 1 skipped",
            "  columns taken: question, answer",
            "  columns left out: source",
            "The first record:",
            *("  user:", "  | 0 and one?", "  assistant:", "  | 1."),
        ]


@pytest.mark.parametrize("flag", ["data", "holdout"])
def test_data_is_shown_or_refused_before_a_base_is_opened(here, heard, flag):
    Path("good.csv").write_text("question,answer\n" + "Who?,I\n" * 5000)
    Path("bad.csv").write_text(Path("good.csv").read_text() + 'Who?,"I\nWho?,You\n')
    Path("base.uleat").write_text("no model")
    with pytest.raises(uzaleat.UzaleatError, match="quote that opens on line 5002"):
        uzaleat.train(**{"data": "good.csv", flag: "bad.csv"}, from_="base.uleat")
    with pytest.raises(uzaleat.UzaleatError, match=r"base\.uleat"):
        uzaleat.train("good.csv", from_="base.uleat", monitor=heard)
    assert "5,000 read" in heard.notes


def test_tuning_shows_the_data_once(here, trained, other_notes, heard):
    uzaleat.train(other_notes, from_=trained, steps=1, monitor=heard)
    assert heard.notes.count("The first record:") == 1


def test_a_holdout_that_nobody_named_is_left_alone(train, jsonl, heard, weight_bits):
    alone = train(model="alone.uleat")
    jsonl("holdout.jsonl", [{"text": "Of some other project."}])
    assert train(monitor=heard).val_loss == alone.val_loss
    assert weight_bits() == weight_bits("alone.uleat") and "holdout" not in heard.notes


@pytest.mark.full
def test_what_the_commands_wrote_does_not_become_data(script, notes, tiny_flags):
    shutil.copy(notes, "notes.txt")
    Path("rows.csv").write_text('text\nA row.\n "\n')
    training = ["train", "--data", ".", "--steps", 3, "--arch", "llama", *tiny_flags]
    with Path("log.txt").open("w") as log:
        script(*training, stdout=log, stderr=log)
    commands = {
        "result.json": [*training, "--model", "second.bin", "--tokenizer", "words.json", "--json"],
        "summary.txt": [*training, "--model", "third.json"],
        "eval.txt": ["eval", "--data", "notes.txt"],
        "eval.json": ["eval", "--data", "notes.txt", "--json"],
        "info.md": ["info"],
        "info.json": ["info", "--json"],
        "data.txt": ["data", "."],
        "data.json": ["data", ".", "--json"],
        "generated.json": ["generate", "--prompt", "a", "--max-tokens", 3, "--json"],
    }
    for name, command in commands.items():
        Path(name).write_text(script(*command).stdout)
    Path("refused.txt").write_text(script(*training, "--lr", -1, status=2).stderr)
    Path("pipe.txt").touch()
    uzaleat.report("model.uleat", out="report.txt")
    uzaleat.load().export("exported", format="hf")
    assert [file.path.name for file in source_of(".", TrainOptions()).find()[0]] == ["notes.txt", "rows.csv"]
    assert next(iter(uzaleat.Records("log.txt")))["text"] == Path("log.txt").read_text()


def test_the_file_that_a_command_prints_to_is_not_read(script, jsonl):
    jsonl("a.jsonl", [{"text": "word " * 5000}] * 5)
    with Path("b.jsonl").open("w") as dump:
        dump.write('{"text": "earlier"}\n')
        dump.flush()
        script("data", ".", "--dump", stdout=dump)
    assert Path("b.jsonl").read_text().count("\n") == 6


def test_a_run_that_began_with_the_usual_holdout_resumes_with_it(train, stop, jsonl, heard):
    jsonl("holdout.jsonl", [{"text": "It was picked up."}])
    with pytest.MonkeyPatch.context() as patch:
        forced = {"takes_usual_holdout": True}
        patch.setattr(
            "uzaleat.training.plan.setup.load_training_data", lambda *a, **k: load_training_data(*a, **k | forced)
        )
        stop(2)
    train(monitor=heard)
    assert "Resuming" in heard.notes and "holdout.jsonl is in this folder" in heard.notes


def test_an_answer_of_weight_0_is_read_but_not_scored(train, jsonl, heard):
    def chat(*weights):
        answers = ({"role": "assistant", "content": f"Try {n}.", "weight": w} for n, w in enumerate(weights))
        return {"messages": [turn for answer in answers for turn in ({"role": "user", "content": "Go."}, answer)]}

    train(jsonl("all.jsonl", [chat(1, 1)]))
    model = uzaleat.load()
    first, both, second = (model.evaluate(jsonl("a.jsonl", [chat(*weights)])) for weights in ((1, 0), (1, 1), (0, 1)))
    assert first == model.evaluate(jsonl("a.jsonl", [chat(1)]))
    assert first.tokens + second.tokens == both.tokens
    assert first.loss * first.tokens + second.loss * second.tokens == pytest.approx(both.loss * both.tokens)

    (record,) = uzaleat.Records(jsonl("a.jsonl", [chat(0, 1), chat(0, 0), chat(0.5, 1)]))
    assert [turn.get("weight") for turn in record["messages"]] == [None, 0, None, None]
