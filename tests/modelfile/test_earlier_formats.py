"""Every release must open, chat with and resume the files in fixtures/. Never make them again to mend these tests.

Commit 8fdbcd5 wrote those of format 1, from generated data. The figures below are its own, from runs that did not stop.

    model            a gpt of sounds.jsonl, with dropout, stopped after step 390 of 400
    int8             a llama that knows the animals' sounds, imported with --quantize int8
    lora             that file, tuned on private/homes.jsonl with --lora 4 for 200 steps
    lora-unfinished  the same run, stopped after step 190
    encoder          a modernbert that has learned private/quiz.jsonl
    carrying         a gpt that overfits private/short.txt, stopped just after step 40 of 400, which is its best
    turned           the same run, stopped after step 390, with the weights of step 40 in turned.best

Commit 5b5e1e9 wrote format-2/turned, a run like that one, with samples.
Commit bb41f3a wrote format-3/turns: a run with --freeze on turns.jsonl, stopped after step 50 of 60. That data has tool
calls, dialogues that are longer than the context, and answers that begin with spaces.

Commit 5e63de0 wrote those of format 4, from the data of format 1.

    llama            a llama of sounds.jsonl
    int8             that file, imported with --quantize int8
    lora             int8, tuned on private/homes.jsonl with --lora 4 for 200 steps
    lora-unfinished  the same run, stopped after step 190
    encoder          a modernbert that has learned private/quiz.jsonl
    unfinished       a gpt of sounds.jsonl, with dropout, stopped after step 390 of 400

Commit d147861 wrote those of format 5.

    bf16             format 4's llama, exported in bfloat16 and imported again
    lora             that file, tuned on private/homes.jsonl with --lora 4 for 200 steps
    lora-unfinished  the same run, stopped after step 190

Commit d21f5c8 wrote format-6/lora-unfinished: format 5's bf16, with a LoRA that has dropout, after step 50 of 60.
Commit abbb95f wrote format-7/lora-unfinished likewise, from format 4's int8 and with no dropout.
"""

import math
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import uzaleat

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
FORMAT_4, FORMAT_5 = FIXTURE.with_name("format-4"), FIXTURE.with_name("format-5")
SOUNDS = {"cat": "Meow", "dog": "Woof", "cow": "Moo", "owl": "Hoot", "bee": "Buzz"}


def test_it_opens():
    facts = uzaleat.load(FIXTURE / "model.uleat").info()
    assert (facts["arch"], facts["parameters"], facts["step"], facts["dialogue"]) == ("gpt", 12_032, 390, True)
    assert [run["finished"] for run in facts["runs"]] == [False]


def test_it_chats():
    model = uzaleat.load(FIXTURE / "model.uleat", threads=1)
    for animal, sound in SOUNDS.items():
        assert model.chat(temperature=0).reply(f"3: the {animal}?").finish().text == f"{sound}, says the {animal}."


def test_it_resumes_on_the_same_batches_and_makes_the_same_updates(here, heard):
    shutil.copytree(FIXTURE, here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    result = uzaleat.train("sounds.jsonl", monitor=heard, threads=1)
    assert "Resuming model.uleat after step 390" in heard.notes
    assert (result.steps, result.tokens) == (400, 156_427)
    before, after = load_file(FIXTURE / "model.uleat"), load_file("model.uleat")
    squares = (((after[name] - before[name]) ** 2).sum() for name in after if name.startswith("weights."))
    assert math.sqrt(sum(squares)) == pytest.approx(0.32432, rel=0.005)  # instruction sets round differently


@pytest.mark.parametrize(
    ("name", "reply", "loss"),
    [
        ("int8", "Moo, says the cow.", 9.518516),
        ("lora", "In the barn.", 1.707434),
        ("lora-unfinished", "In the barn.", 1.708941),
    ],
)
def test_int8_weights_and_adapters_give_what_they_gave(name, reply, loss):
    model = uzaleat.load(FIXTURE / f"{name}.uleat", threads=1)
    assert model.info()["weights"] == "int8"
    assert model.chat(temperature=0).reply("3: the cow?").finish().text == reply
    assert model.evaluate(FIXTURE / "private/homes.jsonl").loss == pytest.approx(loss, 1e-4)


def test_an_adapter_resumes(here, heard):
    shutil.copytree(FIXTURE, here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    options = {"from_": "private/int8.uleat", "lora": 4, "model": "lora-unfinished.uleat", "threads": 1}
    assert uzaleat.train("private/homes.jsonl", monitor=heard, **options).tokens == 46_953
    assert "after step 190" in heard.notes
    loss = uzaleat.load("lora-unfinished.uleat").evaluate("private/homes.jsonl").loss
    assert loss == pytest.approx(1.707434, 1e-4)


@pytest.mark.parametrize("folder", [FIXTURE, FORMAT_4], ids=["1", "4"])
def test_an_encoder_chooses(folder):
    result = uzaleat.load(folder / "encoder.uleat", threads=1).evaluate(FIXTURE / "private/quiz.jsonl")
    assert (result.accuracy, result.tokens) == (1, 1335)


@pytest.mark.parametrize(("name", "stopped_on"), [("carrying", 1.38977), ("turned", 1.234641)])
def test_a_run_that_overfits_resumes_and_ends_on_the_best_weights_that_it_had(here, name, stopped_on):
    shutil.copytree(FIXTURE, here, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def loss(ending):
        return uzaleat.load(f"{name}{ending}.uleat", threads=1).evaluate("private/held.txt").loss

    assert loss(".best" if name == "turned" else "") == pytest.approx(stopped_on, 1e-4)
    result = uzaleat.train("private/short.txt", holdout="private/held.txt", model=f"{name}.uleat", threads=1)
    assert (result.steps, result.best_step) == (400, 40)
    assert loss("") == pytest.approx(1.234641, 1e-4)
    assert loss(".last") == pytest.approx(2.118885, 0.05)  # instruction sets round differently, for 357 steps
    assert Path(f"{name}.1.uleat").read_bytes() == (FIXTURE / f"{name}.uleat").read_bytes()


def test_format_2_keeps_its_command_and_its_samples_and_resumes(here):
    shutil.copyfile(FIXTURE.with_name("format-2") / "turned.uleat", "model.uleat")
    (before,) = uzaleat.load().info()["runs"]
    assert before["command"].endswith(
        " --data short.txt --holdout held.txt --shuffle-buffer 50 --keep-samples --arch gpt --hidden 16 --layers 1"
        " --vocab 262 --context 32 --set heads=1 --set dropout=0.01 --batch 4 --lr 0.02 --weight-decay 0 --seed 0"
        " --steps 400 --precision fp32"
    )
    result = uzaleat.train(FIXTURE / "private/short.txt", holdout=FIXTURE / "private/held.txt", threads=1)
    assert (result.steps, result.tokens, result.best_step) == (400, 46_200, 40)
    assert result.loss == pytest.approx(0.126034, 0.01)
    assert uzaleat.load().evaluate(FIXTURE / "private/held.txt").loss == pytest.approx(1.196875, 1e-4)
    assert uzaleat.load().info()["runs"][0]["samples"] == before["samples"] != []


def test_format_3_resumes_on_the_same_tokens_and_cuts_with_the_same_weights_frozen(here, heard):
    shutil.copytree(FIXTURE.with_name("format-3"), here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    before = load_file("turns.uleat")["weights.embed"].copy()
    result = uzaleat.train("turns.jsonl", model="turns.uleat", monitor=heard, threads=1)
    assert "Resuming turns.uleat after step 50" in heard.notes
    assert (result.tokens, result.loss) == (27_758, pytest.approx(0.770155, 1e-4))
    assert (load_file("turns.uleat")["weights.embed"] == before).all()
    assert "--freeze 'embed*'" in uzaleat.load("turns.uleat").info()["runs"][0]["command"]


@pytest.mark.parametrize(
    ("name", "loss"), [("llama", 8.953563), ("int8", 8.953141), ("lora", 2.198082), ("unfinished", 7.149645)]
)
def test_format_4_gives_what_it_gave(name, loss):
    model = uzaleat.load(FORMAT_4 / f"{name}.uleat", threads=1)
    assert model.evaluate(FIXTURE / "private/homes.jsonl").loss == pytest.approx(loss, 1e-4)
    assert name == "lora" or model.chat(temperature=0).reply("3: the cow?").finish().text == "Moo, says the cow."


@pytest.mark.parametrize(
    ("name", "data", "options", "tokens", "loss"),
    [
        ("unfinished", "sounds.jsonl", {}, 62_240, 0.003216),
        ("lora-unfinished", "private/homes.jsonl", {"from_": "int8.uleat", "lora": 4}, 46_953, 2.190557),
    ],
)
def test_format_4_resumes(here, heard, name, data, options, tokens, loss):
    shutil.copytree(FORMAT_4, here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    result = uzaleat.train(FIXTURE / data, model=f"{name}.uleat", monitor=heard, threads=1, **options)
    assert f"Resuming {name}.uleat after step" in heard.notes
    assert (result.tokens, result.loss) == (tokens, pytest.approx(loss, 1e-3))


@pytest.mark.parametrize(("name", "loss"), [("bf16", 8.952325), ("lora", 2.198444), ("lora-unfinished", 2.198474)])
def test_format_5_gives_what_it_gave(name, loss):
    model = uzaleat.load(FORMAT_5 / f"{name}.uleat", threads=1)
    assert model.evaluate(FIXTURE / "private/homes.jsonl").loss == pytest.approx(loss, 1e-5)


def test_format_5_resumes(here, heard):
    shutil.copytree(FORMAT_5, here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    options = {"from_": "bf16.uleat", "lora": 4, "model": "lora-unfinished.uleat", "threads": 1}
    result = uzaleat.train(FIXTURE / "private/homes.jsonl", monitor=heard, **options)
    assert "Resuming lora-unfinished.uleat after step 190" in heard.notes
    assert (result.tokens, result.loss) == (67_647, pytest.approx(2.208577, 1e-4))


def test_format_6_resumes_with_no_replay(here):
    shutil.copyfile(FIXTURE.with_name("format-6") / "lora-unfinished.uleat", "model.uleat")
    assert uzaleat.load(threads=1).evaluate(FIXTURE / "private/homes.jsonl").loss == pytest.approx(2.261623, 1e-5)
    result = uzaleat.train(FIXTURE / "private/homes.jsonl", threads=1)
    assert (result.steps, result.tokens, result.loss) == (60, 20_309, pytest.approx(2.284126, 1e-4))


def test_format_7_resumes_in_its_precision(here):
    shutil.copyfile(FIXTURE.with_name("format-7") / "lora-unfinished.uleat", "model.uleat")
    assert uzaleat.load(threads=1).evaluate(FIXTURE / "private/homes.jsonl").loss == pytest.approx(2.338179, 1e-5)
    result = uzaleat.train(FIXTURE / "private/homes.jsonl", threads=1)
    assert (result.steps, result.tokens, result.loss) == (60, 20_309, pytest.approx(2.322677, 1e-4))
