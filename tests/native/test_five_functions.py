"""What a library with no header of ours is given, and in which order."""

import json
import shutil
from itertools import groupby

import pytest

import uzaleat


def order(lines):
    return [name for name, _ in groupby(line.split()[0] for line in lines)]


def sequences(lines):
    """The rate, input and target of each training call."""
    parts = (line.removeprefix("step").split("|") for line in lines if line.startswith("step"))
    return [(float(rate), ids.split(), targets.split()) for rate, ids, targets in parts]


def test_the_simplest_plugin_trains_chats_and_trains_again(script, here, build, notes):
    shutil.copy(build("simplest.cpp"), "libmymodel.so")
    (here / "data").mkdir()
    shutil.copy(notes, "data")
    files = ["--model-so", "./libmymodel.so", "--model", "./mymodel.uleat"]
    first = script("--train", "--data", "./data", *files, "--gpu")
    assert "wrote nothing" in first.stderr
    assert "CPU" in first.stderr
    chat = script("--chat", *files, typed="hello\nquit\n")
    assert (chat.stdout, "holds no weights" in chat.stderr) == ("\n", True)
    assert json.loads(script("--train", "--data", "./data", *files, "--json").stdout)["loss"] == 1.5
    assert json.loads(script("info", *files[2:], "--json").stdout)["has_weights"] is False


def test_a_plugin_that_declares_nothing_gets_the_old_defaults(here, build, notes, calls, heard):
    result = uzaleat.train(notes, model_so=build("bigram.cpp"), monitor=heard)
    lines, info = calls(), uzaleat.load().info()
    assert lines[0] == f"init 768 12 {info['sizes']['vocab']} 1024 64 6 4096 10000"
    assert {rate for rate, _, _ in sequences(lines)} == {0.0001}
    assert info["runs"][0]["epochs"] == 3
    assert "--vocab 5259" in result.command
    assert "--batch 8" in result.command


def test_a_step_is_one_call_for_each_row(train, build, calls, jsonl):
    data = jsonl("pairs.jsonl", [{"input": f"question {n}?", "output": "yes " * (n % 5 + 1)} for n in range(60)])
    train(data, model_so=build("bigram.cpp"), steps=5, batch=4, context=64)
    seen = sequences(calls())
    assert len(seen) == 20
    for _, ids, targets in seen:
        assert ids[1:] == targets[:-1]
        assert ids.count(ids[0]) == 2  # the mark that opens a turn: one dialogue, and nothing packed behind it


def test_the_order_of_calls(train, build, calls, notes):
    library = build("bigram.cpp", "HOLDOUT")
    train(model_so=library)
    first = calls()
    assert order(first) == ["init", "holdout", "step", "save", "cleanup"]
    assert json.loads(first[1].removeprefix("holdout "))["text"].strip() in notes.read_text()
    train(model_so=library, hidden=None, context=None)
    again = calls()
    assert (order(again), again[0]) == (["init", "load", "holdout", "step", "save", "cleanup"], first[0])
    with uzaleat.load(model_so=library) as model:
        model.generate("The")
    lines = calls()
    assert order(lines) == ["init", "load", "generate", "cleanup"]
    assert lines[2].startswith("generate 50 0.800000 0.900000 |")


def test_cleanup_runs_once_when_training_fails(train, mistaken, calls):
    with pytest.raises(uzaleat.UzaleatError, match="not a finite number"):
        train(model_so=mistaken("NAN_LOSS"), steps=10)
    assert calls().count("cleanup") == 1


def test_the_holdout_file_of_the_folder_reaches_the_plugin_as_it_is(train, build, calls, jsonl):
    jsonl("holdout.jsonl", [{"input": "Is it held?", "output": "It is."}])
    train(model_so=build("bigram.cpp", "HOLDOUT"))
    assert 'holdout {"input": "Is it held?", "output": "It is."}' in calls()


def test_metrics_are_kept_between_calls_and_shown(train, build, heard):
    result = train(model_so=build("bigram.cpp"), monitor=heard)
    assert heard.steps[-1].info == f"fl_updates 7  gpu_calls 40  counting{'x' * 248}"
    assert result.gpu_calls == 40


def test_what_a_plugin_prints_stays_out_of_the_json(script, build, notes, tiny_flags):
    done = script("train", "--data", notes, "--model-so", build("bigram.cpp"), *tiny_flags, "--steps=2", "--json")
    assert json.loads(done.stdout)["steps"] == 2
    assert "chatter" in done.stderr


def test_two_live_models_of_one_library_share_nothing(train, build, here):
    library = build("bigram.cpp")
    for name in "ab":
        (here / f"{name}.txt").write_text(f"x{name}" * 400)
        train(f"{name}.txt", model=f"{name}.uleat", model_so=library, vocab=259)
    models = [uzaleat.load(f"{name}.uleat", model_so=library) for name in "ab"]
    assert [model.generate("x", max_tokens=3).text for model in models * 2] == ["axa", "bxb"] * 2


def test_a_library_in_the_working_folder_is_found_by_its_bare_name(train, build):
    shutil.copy(build("bigram.cpp"), "libx.so")
    assert train(model_so="libx.so").steps == 5


def test_a_model_file_never_loads_the_library_that_it_names(train, build, calls):
    train(model_so=build("bigram.cpp"))
    calls()
    with pytest.raises(uzaleat.UzaleatError, match=r"add --model-so .*libbigram\.so"):
        uzaleat.load().generate("The")
    assert calls() == []


def test_threads_reach_openmp(train, build, calls):
    train(model_so=build("bigram.cpp", "PARALLEL", flags=["-fopenmp"]), threads=5)
    assert "threads 5" in calls()


def test_what_needs_an_extension_is_refused_by_name(train, build, notes):
    library = build("bigram.cpp")
    train(model_so=library)
    model = uzaleat.load(model_so=library)
    with pytest.raises(uzaleat.UzaleatError, match="--top-k needs the function model_logits"):
        model.generate(top_k=5)
    with pytest.raises(uzaleat.UzaleatError, match="eval needs the function model_score"):
        model.evaluate(notes)
    with pytest.raises(uzaleat.UzaleatError, match=r"no setting 'heads'.*--set needs.*model_set"):
        train(model="other.uleat", model_so=library, settings={"heads": 2})
