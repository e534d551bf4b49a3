"""Runs on pairs and thumbs: which objective is chosen, what resumes, and what the user is told."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.training.test_frozen_base import base as base
from tests.training.test_frozen_base import weights_in
from uzaleat import UzaleatError
from uzaleat.config import Length, TrainConfig
from uzaleat.data.batches.cutting import cut_alike
from uzaleat.modelfile.run import Run
from uzaleat.training.callbacks import reference
from uzaleat.training.verdict import verdict_of

PAIRS = [{"prompt": f"Say {n}", "chosen": f"Yes, {n % 7}.", "rejected": "No."} for n in range(24)]
THUMBS = [{"prompt": f"Say {n}", "completion": ["No.", "Yes."][n % 2], "label": n % 2 == 1} for n in range(24)]
ROWS = {"dpo": PAIRS, "kto": THUMBS}


@pytest.fixture
def tune(jsonl, trained):
    def tune(rows=PAIRS, held=None, **options):
        usual = {"from_": trained, "steps": 6, "batch": 4, "threads": 1, "sample_every": 0, "precision": "fp32"}
        usual |= {"model": "model.uleat", "holdout": held and jsonl("held.jsonl", held)}
        return uzaleat.train(jsonl("rows.jsonl", rows), **usual | options)

    return tune


@pytest.mark.parametrize(("name", "start"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_the_data_chooses_the_objective_and_validation_follows_it(tune, name, start):
    rows, settings = ROWS[name], {"beta": 0.2, "sft_weight": 0}
    result = tune(rows[:18], rows[18:], steps=12, lr=0.002, settings=settings, log="log.jsonl", sample_every=6)
    first, *_, last = map(json.loads, Path("log.jsonl").read_text().splitlines())
    assert result.objective == name and f"--set {name}.beta=0.2" in result.command
    assert first["loss"] == pytest.approx(start) and result.val_loss < 0.8 * start
    assert (last["val_accuracy"], last["val_answer_loss"]) == (result.val_accuracy, result.val_metrics["answer_loss"])
    assert result.val_metrics.get("reward_accuracy", result.val_accuracy) == 1 and "100%" in result.verdict
    assert uzaleat.load().evaluate("held.jsonl").loss == pytest.approx(result.val_metrics["answer_loss"], rel=1e-5)
    assert "Loss, in nats" in uzaleat.report().read_text()


def test_unasked_it_also_teaches_the_good_answers_and_named_it_goes_gently(tune):
    unasked, named = tune(steps=1), tune(steps=1, objective="dpo", model="named.uleat")
    assert "--set dpo.sft_weight=1.0 --objective dpo" in unasked.command and "sft_weight" not in named.command
    assert unasked.loss > 1 and named.loss == pytest.approx(math.log(2))
    rates = [float(one.command.partition("--lr ")[2].split()[0]) for one in (unasked, named)]
    assert rates[0] == pytest.approx(10 * rates[1], rel=0.05)


@pytest.mark.full
def test_a_system_message_comes_before_both_answers(tune):
    tune(steps=1, system="Be brief.")
    tune([{"system": "Be brief.", **pair} for pair in PAIRS], steps=1, model="own.uleat")
    tune(steps=1, model="none.uleat")
    assert weights_in("model.uleat") == weights_in("own.uleat") != weights_in("none.uleat")


@pytest.mark.parametrize("name", ROWS)
def test_a_run_resumes_to_the_bit_with_the_reference_that_it_began_with(tune, pause, name, heard):
    rows = ROWS[name][:18], ROWS[name][18:]
    whole = tune(*rows, model="whole.uleat", steps=8)
    pause(*rows, steps=8)
    with pytest.raises(UzaleatError, match="give the --holdout that it began with"):
        tune(rows[0], rows[1][1:], steps=8)
    assert tune(*rows, steps=8, monitor=heard).val_loss == whole.val_loss
    assert "Resuming" in heard.notes and "first scores" not in heard.notes
    assert weights_in("model.uleat") == weights_in("whole.uleat")


@pytest.mark.full
def test_so_does_a_lora_on_streamed_weights_in_4_bits(tune, pause, base, short_of_memory, heard):
    assert tune(from_=base, lora=2, lr=0.02, objective="dpo", model="resident.uleat").loss < 0.6
    short_of_memory()
    pause(from_=base, lora=2, lr=0.02, objective="dpo", save_every="0.000001s")
    tune(from_=base, lora=2, monitor=heard)
    assert "Resuming" in heard.notes and weights_in("model.uleat") == weights_in("resident.uleat")


@pytest.mark.full
def test_the_reference_scores_only_what_a_short_run_reaches(tune, pause, monkeypatch, heard):
    tune(steps=4, model="all.uleat")
    monkeypatch.setattr(reference, "SPARE_SECONDS", 0)
    pause(steps=4)
    assert tune(steps=9, monitor=heard).steps == 4 and "can take no more" in heard.warnings
    assert weights_in("model.uleat") == weights_in("all.uleat")


@pytest.mark.full
def test_next_learns_only_the_good_answers(tune):
    tune(objective="next")
    tune([{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS], model="plain.uleat")
    assert weights_in("model.uleat") == weights_in("plain.uleat")


@pytest.mark.full
def test_a_model_from_nothing_keeps_next_on_its_data(train, stop, jsonl, heard):
    stop(2, data=(pairs := jsonl("pairs.jsonl", PAIRS)))
    assert train(pairs, monitor=heard).objective == "next" == train(pairs).objective
    assert "Resuming" in heard.notes and "--objective dpo compares good with bad" in heard.notes
    shutil.copy("model.uleat", "other.uleat")
    assert train(jsonl("thumbs.jsonl", THUMBS), model="other.uleat").objective == "kto"
    assert train(pairs, model="model.uleat", objective="dpo").objective == "dpo" == train(pairs).objective


@pytest.mark.full
def test_data_that_is_not_plainly_of_one_kind_is_learned_as_its_good_answers(tune, heard):
    mixed = [*PAIRS, {"prompt": "Hi", "completion": "Hello."}, {"prompt": "Hi", "chosen": "A", "rejected": "A"}]
    assert tune(mixed, steps=1).objective == "next" == tune(THUMBS[1::2], steps=1, model="up.uleat").objective
    assert tune(mixed, steps=1, objective="dpo", model="named.uleat", monitor=heard).objective == "dpo"
    assert "1 records of" in heard.warnings and "chosen and rejected are the same" in heard.warnings


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (THUMBS, {"objective": "dpo"}, "needs pairs, such as .* has thumbs, which are for --objective kto"),
        ([{"text": "Some text."}], {"objective": "kto"}, "needs thumbs, such as .* has none"),
        (PAIRS, {"held": THUMBS}, "held.jsonl has thumbs"),
        (THUMBS[1::2], {"objective": "kto"}, "every thumb is up, .* give --objective next"),
        (THUMBS[::2], {"objective": "kto"}, "every thumb is down"),
        (PAIRS, {"settings": {"beta": 0}}, "beta must be above 0"),
        (PAIRS, {"objective": "dpo", "from_": None, "arch": "modernbert"}, "call for `masked`"),
    ],
)
def test_what_cannot_be_learned_is_refused(tune, rows, options, message):
    with pytest.raises(UzaleatError, match=message):
        tune(rows, **options)
    assert not Path("model.uleat").exists()


@pytest.mark.full
def test_long_pairs_are_shortened_and_uneven_thumbs_are_told(tune, heard):
    long = {"prompt": "Tell me more. " * 30, "chosen": "Yes. " * 30, "rejected": "No."}
    tune([*PAIRS[:3], long], PAIRS[5:7], steps=2, monitor=heard)
    tune([*THUMBS[1::2], *THUMBS[:4:2]], THUMBS[4:8:2], steps=1, model="thumbs.uleat", monitor=heard)
    assert "of 4 pairs are longer than the context, and are shortened" in heard.notes
    assert "--set undesirable_weight=6 would balance" in heard.warnings


@pytest.mark.full
def test_eval_writes_the_chosen_answers_and_tells_of_long_pairs(trained, jsonl, heard):
    pairs = [*PAIRS[:3], {"prompt": "Tell me more. " * 30, "chosen": "Yes.", "rejected": "No."}]
    model, options = uzaleat.load(trained, monitor=heard), {"answers": True, "max_tokens": 4}
    result = model.evaluate(jsonl("pairs.jsonl", pairs), **options)
    plain = model.evaluate(
        jsonl("plain.jsonl", [{"prompt": x["prompt"], "reply": x["chosen"]} for x in pairs]), **options
    )
    assert result.f1 == plain.f1 and hasattr(result, "accuracy") and not hasattr(plain, "accuracy")
    assert "1 of 4 pairs are longer than the context" in heard.warnings


def test_both_answers_see_the_same_head_and_end_of_a_long_prompt():
    prompt, answers = ~np.arange(10, dtype=np.int32), [np.arange(20, 30), np.arange(40, 42)]
    chosen, rejected = (one.tolist() for one in cut_alike([prompt, prompt], answers, 1, 8))
    assert (chosen, rejected) == ([~0, ~7, ~8, ~9, 20, 21, 22, 23, 24], [~0, ~7, ~8, ~9, 40, 41])


@pytest.mark.full
def test_a_mix_repeats_whole_pairs(jsonl, trained):
    data = [f"{jsonl('a.jsonl', PAIRS[:8])}:1", f"{jsonl('b.jsonl', PAIRS[8:10])}:1"]
    result = uzaleat.train(data, from_=trained, epochs=1, batch=1, sample_every=0)
    assert result.objective == "dpo" and result.steps in (15, 16, 17)


@pytest.mark.full
def test_a_preference_that_ruins_the_good_answers_is_judged_so(tune):
    alike = [{"prompt": f"Say {n}", "chosen": "the object is a", "rejected": "the object is"} for n in range(9)]
    verdict = tune(PAIRS, alike, steps=20, lr=0.02, objective="dpo").verdict
    assert "far less likely" in verdict and "try --set sft_weight=1" in verdict


@pytest.mark.parametrize(
    ("answer_losses", "kind", "words"), [((4, 3, 2), "converged", "near 0"), ((4, 2, 3), "worse", "from 2.00 to 3.00")]
)
def test_a_loss_that_falls_for_ever_does_not_call_for_a_longer_run(answer_losses, kind, words):
    config = TrainConfig(length=Length("steps", 40), batch=4, lr=1e-3, records="pairs")
    run = Run(config, "data", step=40, finished=True, loss=0.0)
    for step, loss, answers in zip((0, 20, 40), (0.69, 1e-3, 1e-6), answer_losses, strict=True):
        run.validations.append({"step": step, "loss": loss, "accuracy": 1, "metrics": {"answer_loss": answers}})
    verdict = verdict_of(run, 1000)
    assert verdict.kind == kind and words in verdict.text and "should do better" not in verdict.text


@pytest.mark.full
def test_a_cluster_refuses(jsonl, trained, on_ranks):
    errors = on_ranks(2, fails=True, from_=trained, data=jsonl("pairs.jsonl", PAIRS))
    assert "--cluster cannot share out a loss over pairs" in errors
