"""--schedule, --warmup, --clip, --eval-every, --patience, --log and --system."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import uzaleat
from tests.components.conftest import logged as logged
from tests.serving.servers import serving, user
from uzaleat import UzaleatError

LOG = Path("log.jsonl")


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 4, 0.2])
def test_the_rates_are_those_of_transformers_but_no_step_is_wasted_at_zero(train, logged, schedule, warmup):
    train(steps=20, lr=0.01, schedule=schedule, warmup=warmup, log=LOG)
    rising, sgd = 4 if warmup else 0, torch.optim.SGD([torch.zeros(1)], 0.01)
    (factor,) = transformers.get_scheduler(
        schedule.replace("constant", "constant_with_warmup"), sgd, rising, 20
    ).lr_lambdas
    expected = [0.01 * factor(step + (step < rising)) for step in range(20)]
    assert logged("lr")[warmup == 0.2 :] == pytest.approx(expected[warmup == 0.2 :])


def test_a_warm_up_as_long_as_the_run_is_pointed_out(train, heard):
    train(warmup=500, epochs=0.2, schedule="linear", monitor=heard)
    assert "--warmup 500 lasted the whole run" in heard.warnings


def test_a_warm_up_in_steps_holds_under_epochs(train, logged):
    train(epochs=1, lr=0.01, schedule="cosine", warmup=5, log=LOG)
    rates = logged("lr")
    assert rates[:6] == pytest.approx([0.002, 0.004, 0.006, 0.008, 0.01, 0.01])
    assert rates[5:] == sorted(rates[5:], reverse=True) and rates[-1] < 1e-4


@pytest.mark.parametrize(("clip", "is_clipped"), [(0.01, True), (0, False)])
def test_the_log_has_the_gradients_norm_from_before_clipping(stop, logged, clip, is_clipped):
    stop(1, clip=clip, settings={"beta1": 0}, log=LOG)  # so that AdamW's mean is the clipped gradient
    squares = [np.square(x).sum() for name, x in load_file("model.uleat").items() if name.startswith("optimizer.mean")]
    (norm,) = logged("grad_norm")
    assert norm > 0.1 and np.sqrt(sum(squares)) == pytest.approx(clip if is_clipped else norm, rel=1e-3)


def test_a_resumed_run_keeps_these_choices_and_appends_to_its_log(train, stop, logged, weight_bits):
    options = {"steps": 9, "schedule": "cosine", "warmup": 3, "clip": 0.1, "eval_every": 4}
    train(model="whole.uleat", log="whole.jsonl", **options)
    stop(5, log=LOG, **options)
    result = train(steps=9, log=LOG)
    assert weight_bits() == weight_bits("whole.uleat")
    for key in ("step", "loss", "lr", "grad_norm", "val_loss", "tokens"):
        assert logged(key) == logged(key, "whole.jsonl")
    assert [step for step, loss in enumerate(logged("val_loss"), 1) if loss] == [4, 8, 9]
    assert logged("val_loss")[-1] == result.val_loss
    assert all(flag in result.command for flag in ("--schedule cosine --warmup 3", "--clip 0.1", "--eval-every 4"))


def test_a_log_is_no_data_and_spoils_no_other_file(train, stop, notes, heard):
    Path("data").mkdir()
    shutil.copy(notes, "data")
    stop(2, data="data", log="data/log.jsonl")
    with Path("data/log.jsonl").open("a") as file:
        file.write('{"run": 1, "st')  # as a power cut leaves it
    train("data", log="data/log.jsonl", monitor=heard)
    assert "Resuming" in heard.notes
    assert json.loads(Path("data/log.jsonl").read_text().splitlines()[3])["step"] == 3
    for other in ("data/notes.txt", "model.uleat", "new.uleat", "data"):
        with pytest.raises(UzaleatError, match="--log"):
            train(model="new.uleat", log=other)
    assert Path("data/notes.txt").read_bytes() == notes.read_bytes()


def test_a_log_that_cannot_be_written_ends_no_run(train, heard):
    assert train(log="/dev/full", monitor=heard).steps == 5
    assert heard.warnings.count("--log /dev/full ends before step 1") == 1


def test_the_step_that_diverges_is_logged(train, logged):
    with pytest.raises(UzaleatError, match="not a finite number"):
        train(lr=1e9, clip=0, weight_decay=1e9, steps=50, log=LOG)
    assert logged("loss")[-1] is None and None not in logged("loss")[:-1]


def test_patience_ends_the_run_on_its_best_weights_also_across_a_resume(train, stop, overfit, runs, weight_bits):
    options = overfit | {"eval_every": 5, "patience": 3}
    whole = train(**options, model="whole.uleat")
    assert whole.steps == whole.best_step + 15 < 100 and "3 validations did not beat" in whole.stopped
    assert "--steps 100" in whole.command and "--patience 3" in whole.command
    assert uzaleat.load("whole.uleat").evaluate("held.txt").loss == pytest.approx(whole.val_loss, rel=1e-5)
    stop(whole.steps - 3, **options)
    assert train(**overfit).steps == whole.steps and weight_bits() == weight_bits("whole.uleat")
    losses = {one["step"]: one["loss"] for one in runs()[0]["validations"]}
    assert list(losses) == list(range(5, whole.steps + 1, 5)) and min(losses, key=losses.get) == whole.best_step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "short.txt", "patience": 2}, "--patience would do nothing, since no data is held out"),
        ({"data": "short.txt", "eval_every": 2}, "--eval-every would do nothing"),
        ({"patience": 2, "eval_every": 0}, "validates only at the end"),
        ({"system": "Be brief."}, "the data has no dialogues"),
        ({"schedule": "cosin"}, "must be one of constant, linear, cosine"),
        ({"warmup": 2.5}, "a number of steps, or a share"),
    ],
)
def test_what_cannot_work_is_refused(train, overfit, options, message):
    with pytest.raises(UzaleatError, match=message):
        train(**options)


def test_a_system_message_is_trained_on_and_then_used(train, jsonl, weight_bits):
    def rows(system):
        opening = [{"role": "system", "content": system}] if system else []
        usual = [{"messages": [*opening, *user(f"{n}?"), {"role": "assistant", "content": "Arr."}]} for n in range(9)]
        own = [{"role": "system", "content": "Be dull."}, *user("1?"), {"role": "assistant", "content": "Yes."}]
        return [*usual, *[{"messages": own}] * 3]

    data, spelt = jsonl("plain.jsonl", rows(None)), jsonl("spelt.jsonl", rows("Be a pirate."))
    assert list(uzaleat.Records(data, system="Be a pirate.")) == list(uzaleat.Records(spelt))
    train(data, system="Be a pirate.", steps=150, context=64)
    train(spelt, model="spelt.uleat", steps=150, context=64)
    assert weight_bits() == weight_bits("spelt.uleat")

    model = uzaleat.load()
    assert model.evaluate(data).loss == model.evaluate(spelt).loss != model.evaluate(data, system="").loss
    assert model.chat().messages[0]["content"] == "Be a pirate." and model.chat("").messages == []
    assert model.choose("1?", ["Arr.", "Yes."]) != uzaleat.load("spelt.uleat").choose("1?", ["Arr.", "Yes."])
    with serving(Path("model.uleat").resolve()) as server:
        create = server.client.chat.completions.create
        replies = [
            create(model="any", messages=row["messages"][:-1], temperature=0)
            for row in (rows(None)[1], rows("Be a pirate.")[1], rows(None)[-1])
        ]
    assert [reply.choices[0].message.content for reply in replies] == ["Arr.", "Arr.", "Yes."]
    assert replies[0].usage.prompt_tokens == replies[1].usage.prompt_tokens


def test_later_training_keeps_the_system_message_unless_it_is_told_not_to(
    train, stop, jsonl, notes, heard, weight_bits
):
    data = jsonl("talk.jsonl", [{"prompt": f"{n}?", "response": "Arr."} for n in range(20)])
    train(data, system="Be a pirate.", model="whole.uleat")
    stop(2, data=data, system="Be a pirate.")
    train(data, monitor=heard)
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("whole.uleat")
    assert (
        "--system 'Be a pirate.'" in train(data, from_="whole.uleat", lora=2, vocab=None, model="tuned.uleat").command
    )
    assert "--system" not in train(notes, model="model.uleat").command
    assert uzaleat.load().info()["system"] == "Be a pirate."
    train(data, system="", model="model.uleat")
    assert uzaleat.load().chat().messages == []
