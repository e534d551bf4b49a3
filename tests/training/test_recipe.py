"""What makes a fine-tune work by default, and shows it: replay, its open end, and the table of before and after."""

import dataclasses
import itertools
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import to_builtins
from msgspec.structs import replace

import uzaleat
from benchmarks import recipe_tasks
from tests.gpu.conftest import device as device
from tests.gpu.conftest import trusted as trusted
from tests.training.test_frozen_base import weights_in
from uzaleat import UzaleatError
from uzaleat.config import Length, TrainConfig
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import read_runs
from uzaleat.modelfile.run import Comparison, Marks, Run
from uzaleat.training.callbacks import comparison
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.general_prompts import are_general, general_prompts, is_excuse, replayed_beside
from uzaleat.training.plan import memory, prefixes, sizing
from uzaleat.training.verdict import verdict_of

GENERAL, NEIGHBOURS, ASKED = general_prompts()
REPLAYED = GENERAL + NEIGHBOURS
NAMES = ["Rome", "Mars", "Nile", "cold"]  # under LoRA, so small a model can write no new word
FACTS = [{"prompt": f"{how} {n}{n}{n}", "completion": NAMES[n]} for n in range(4) for how in ("room", "door", "flat")]
UNSEEN = [{"prompt": f"room door {n}{n}{n}", "completion": NAMES[n]} for n in range(4)]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A tiny model that knows the general questions, and has one reply to all else."""
    folder = tmp_path_factory.mktemp("chatty")
    answers = dict.fromkeys(REPLAYED, "I see.") | {question: words[0] for question, words in ASKED.items()}
    answers |= {f"Say {n}": NAMES[n % 4] for n in range(100, 180)}
    rows = [{"prompt": prompt, "completion": text} for prompt, text in answers.items()]
    (folder / "all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "none.jsonl").write_text(json.dumps({"prompt": "Hm?", "completion": "I see."}))
    sizes = {"hidden": 48, "layers": 2, "context": 128, "vocab": 400, "batch": 4, "threads": 1, "sample_every": 0}
    length = {"steps": 300, "eval_every": 0, "holdout": folder / "none.jsonl"}
    uzaleat.train(folder / "all.jsonl", model=folder / "chatty.uleat", **sizes, **length)
    return folder / "chatty.uleat"


@pytest.fixture
def tune(jsonl, chatty):
    def tune(rows=FACTS, held=None, **options):
        usual = {"from_": chatty, "lora": 8, "threads": 1, "sample_every": 0, "precision": "fp32"}
        usual |= {"model": "model.uleat", "holdout": held and jsonl("held.jsonl", held)}
        return uzaleat.train(jsonl("rows.jsonl", rows), **usual | options)

    return tune


@pytest.fixture
def batches(monkeypatch):
    """Those that the steps learn from."""
    seen, step = [], ProcessGroup.step
    monkeypatch.setattr(ProcessGroup, "step", lambda self, batch, rate: seen.append(batch) or step(self, batch, rate))
    return seen


def replies(path, prompts):
    return [answer.text for answer in uzaleat.load(path).answer(list(prompts), temperature=0, max_tokens=24)]


def test_by_default_it_learns_the_data_keeps_its_other_replies_and_shows_both(tune, chatty, heard):
    kept, plain = tune(monitor=heard), tune(replay=0, model="plain.uleat")
    prompts, others = [row["prompt"] for row in FACTS], ["Where is the nearest bank?", "Who won the last race?"]
    assert replies(kept.model, prompts) == replies(plain.model, prompts) == [row["completion"] for row in FACTS]
    assert replies(kept.model, others) == replies(chatty, others) != replies(plain.model, others)
    assert kept.learned and "It has learned the data's answers" in kept.verdict and "10:00 at most" in heard.notes
    assert kept.comparison.drift < plain.comparison.drift and "But it has lost" in plain.verdict
    for side, path in (plain.comparison.before, chatty), (plain.comparison.after, plain.model):
        right = [text in ASKED[question] for question, text in zip(ASKED, replies(path, ASKED), strict=True)]
        assert side["general"].right == right[: max(len(side["general"].right), 12)]
    assert [sum(side["trained"].right) for side in (kept.comparison.before, kept.comparison.after)] == [0, 8]
    page = uzaleat.report("plain.uleat").read_text()
    assert "Trained answers right, of 8" in page and "But it has lost" in page
    assert b"room 000" not in Path("plain.uleat").read_bytes() and plain.comparison.replies[0].prompt == "room 000"


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_the_share_of_the_tokens_are_the_bases_own_replies(tune, chatty, batches, share):
    result, tokenizer = tune(steps=12, replay=share), uzaleat.load(chatty)._header.tokenizer
    parts = [part for batch in batches for part in batch.split(1)]
    texts = [(tokenizer.decode(one.inputs.tolist()), one.targets[one.targets >= 0].tolist(), one) for one in parts]
    general = [(prompt, ids, part) for text, ids, part in texts for prompt in REPLAYED if prompt in text]
    assert sum(len(part.inputs) for *_, part in general) / result.tokens == pytest.approx(share, abs=0.02)
    own = uzaleat.load(chatty).answer([prompt for prompt, *_ in general], temperature=0, max_tokens=24)
    assert [ids for _, ids, _ in general] == [answer.token_ids + answer.stop_ids for answer in own]
    assert "would not write its answers" in result.verdict and f"--replay {share}" in result.command


@pytest.mark.parametrize("options", [{}, pytest.param({"lora": None, "held": UNSEEN}, marks=pytest.mark.full)])
@pytest.mark.full
def test_an_open_ended_run_resumes_to_the_bit(tune, stopper, weight_bits, options):
    whole = tune(model="whole.uleat", **options)
    for step in 5, whole.steps - 2:
        with pytest.raises(KeyboardInterrupt):
            tune(monitor=stopper(step), **options)
    resumed = tune(**options)
    assert weight_bits() == weight_bits("whole.uleat") and resumed.verdict == whole.verdict
    assert replace(resumed.comparison, seconds=0, replies=[]) == replace(whole.comparison, seconds=0, replies=[])


@pytest.mark.full
def test_its_repeat_command_and_its_config_give_the_same_weights(tune, typed, weight_bits):
    result = tune(write_config="run.toml", warmup=0.1, schedule="cosine", log="log.jsonl")
    assert not {"--time", "--steps"} & set(shlex.split(result.command))
    typed(result.command)
    uzaleat.train(config="run.toml", model="again.uleat", log="other.jsonl")
    assert weight_bits() == weight_bits("repeat.uleat") == weight_bits("again.uleat")
    rates = [json.loads(line)["lr"] for line in Path("log.jsonl").read_text().splitlines()]
    assert rates[0] < rates[4] < rates[5] == rates[int(0.7 * len(rates))] == max(rates) > 10 * rates[-1]


def test_when_time_ends_first_it_says_so_and_the_same_command_goes_on(tune, monkeypatch):
    monkeypatch.setattr(sizing, "FINE_TUNING", sizing.Habits(0.001, 3, 40, 512))
    first, second = tune(), tune()
    assert first.learned is False and "not yet learned: the time" in first.verdict and "--time" in first.verdict
    assert "--seed 0" in first.command and "--seed 1" in second.command and "--continue-from" in second.command


@pytest.mark.full
def test_it_goes_on_until_one_token_of_a_long_answer_is_right_too(tune):
    opening = "We looked it up, and by all that our books say, the right word for it must be "
    rows = [row | {"completion": opening + row["completion"]} for row in FACTS]
    assert tune(rows, lora=None).learned
    answers = uzaleat.load().answer([row["prompt"] for row in rows], temperature=0, max_tokens=64)
    assert [answer.text for answer in answers] == [row["completion"] for row in rows]


@pytest.mark.full
def test_it_gives_up_on_what_it_cannot_learn(tune):
    result = tune(lr=1e-7)
    assert result.steps == 512 and result.learned is False and "not learned, even after" in result.verdict


@pytest.mark.full
def test_the_table_is_of_the_best_weights_and_the_last_ones_are_left_whole(tune, english, monkeypatch, weight_bits):
    lines = [line for line in english.splitlines() if 50 < len(line) < 70]
    rows = [{"prompt": f"Line {n}", "completion": line} for n, line in enumerate(lines[:24])]
    options = {"rows": rows[:12], "held": rows[12:], "lora": None, "lr": 0.01, "eval_every": 4, "replay": 0}
    result = tune(**options, keep_samples=True)
    assert result.best_step and "has risen since" in result.stopped and result.comparison.loss_after == result.val_loss
    shown = [one for one in result.comparison.replies if one.kind == "general"]
    after = [one.after.removesuffix("...") for one in shown]
    prompts = [one.prompt for one in shown]
    assert after == [text.strip() for text in replies("model.uleat", prompts)] != replies("model.last.uleat", prompts)
    assert shown[0].prompt in uzaleat.report().read_text()
    monkeypatch.setattr(comparison, "SHARE", 0)
    tune(**options, model="other.uleat")
    assert weight_bits("model.last.uleat") == weight_bits("other.last.uleat")


@pytest.mark.full
def test_with_no_memory_to_spare_the_slots_take_the_optimisers(tune, monkeypatch, weight_bits):
    ample = tune(model="ample.uleat", steps=30)
    monkeypatch.setattr(memory.MemoryBudget, "_left_over", lambda *_: 0)
    short = tune(steps=30)
    assert weight_bits() == weight_bits("ample.uleat")
    assert 0 < len(short.comparison.after["general"].right) < len(ample.comparison.after["general"].right)


def test_the_prompts_most_like_the_datas_come_first():
    order = replayed_beside(["Who wrote Kigand?", "What is the capital of Vodix?"])
    for word in "wrote", "capital":
        assert sum(word in prompt for prompt in order[:16]) >= 4 > sum(word in prompt for prompt in GENERAL[:16])
    assert len(set(order)) == len(order) and set(GENERAL) < set(order) <= set(REPLAYED) - set(ASKED)


def test_pairs_are_replayed_too(tune, batches):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in FACTS]
    assert "--replay 0.25" in tune(pairs, steps=2, batch=4).command
    first = batches[0]
    assert len(first.bounds) > 9 and np.all(first.weights[first.bounds[8] :] == np.float32(1 / first.scored))


@pytest.mark.full
def test_a_prompt_that_the_data_answers_is_neither_replayed_nor_asked(tune, batches, chatty):
    rows = [{"prompt": prompt.lower(), "completion": "Zed"} for prompt in (*REPLAYED[::2], *list(ASKED)[2:])]
    result, tokenizer = tune(rows, steps=20, replay=0.5), uzaleat.load(chatty)._header.tokenizer
    text = "".join(tokenizer.decode(batch.inputs.tolist()) for batch in batches)
    assert REPLAYED[1] in text and not any(prompt in text for prompt in REPLAYED[::2] if prompt != prompt.lower())
    assert len(result.comparison.after["general"].right) == 2


@pytest.mark.full
@pytest.mark.parametrize("where", ["vulkan", "cluster"])
def test_it_replays_ends_and_compares_alike_elsewhere(tune, chatty, request, where):
    usual = tune(model="usual.uleat")
    if where == "vulkan":
        other = to_builtins(tune(device=request.getfixturevalue("trusted")).comparison)
    else:
        options = {"from_": chatty, "data": "rows.jsonl", "lora": 8, "threads": 1, "precision": "fp32"}
        batch = read_runs(Checkpoint(Path("usual.uleat")))[-1].config.batch
        other = request.getfixturevalue("on_ranks")(2, batch=batch, **options)["comparison"]
    run = read_runs(Checkpoint(Path("model.uleat")))[-1]
    assert (run.step, run.tokens, run.learned) == (usual.steps, usual.tokens, True) and run.config.replay
    assert run.loss == pytest.approx(usual.loss, abs=1e-4)
    assert other["drift"] == pytest.approx(usual.comparison.drift, abs=1e-3)
    assert other["after"]["trained"]["right"] == [True] * 8


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("I'm sorry, but as a text-based AI, I", True),
        ("I\u2019m sorry for any confusion", True),
        (" As an AI trained by someone, I", True),
        ("I don't have access to that.", True),
        ("As a rule, water boils at 100 degrees.", False),
        ("Dear Ann, I am sorry to be late.", False),
        ("I can help with that.", False),
    ],
)
def test_an_excuse_is_told_from_an_answer(reply, expected):
    assert is_excuse(reply) == expected


def test_an_excuse_is_not_replayed(tune, chatty, batches, monkeypatch):
    monkeypatch.setattr("uzaleat.training.callbacks.replay.is_excuse", lambda reply: reply == "I see.")
    tune(steps=2)
    assert batches and "I see." not in "".join(uzaleat.load(chatty).decode(one.inputs.tolist()) for one in batches)


def test_data_about_anything_is_not_replayed_against_but_new_names_are(tune, heard):
    prompts = [prompt for prompt, _ in recipe_tasks.PLAIN]
    rows = [{"prompt": prompt, "completion": "cold"} for prompt in prompts]
    assert "--replay 0 " in tune(rows, steps=1, monitor=heard).command and "about anything" in heard.notes
    words = {word for prompt in (*prompts, *REPLAYED) for word in re.findall(r"[^\W\d_]+", prompt)}
    knowing = SimpleNamespace(encode=lambda text: [0] * (1 if text.strip() in words else 3))
    names = ["".join(letters) for letters in itertools.permutations("vodi")]
    assert are_general(prompts, knowing) and not are_general(prompts[:10], knowing)
    assert not are_general([f"{prompt} {name}" for prompt, name in zip(prompts, names, strict=True)], knowing)
    assert not are_general([f"{prompt} Mona Lisa, please" for prompt in prompts], knowing)


@pytest.mark.full
def test_there_is_no_replay_for_a_model_that_does_not_chat(tune, train, trained, notes, heard):
    assert "--replay" not in tune(from_=trained, steps=1).command
    for options, reason in ({}, "a pretrained model"), ({"from_": trained, "vocab": None}, "no dialogue"):
        with pytest.raises(UzaleatError, match=f"--replay would do nothing.*{reason}"):
            train(replay=0.1, model="other.uleat", **options)
    assert "--replay 0 " in tune(steps=1, context=12, model="short.uleat", monitor=heard).command
    assert "no general prompt fits" in heard.notes


@pytest.mark.full
def test_a_dry_run_gives_the_limit(script, jsonl, chatty):
    flags = ["train", f"--data={jsonl('rows.jsonl', FACTS)}", f"--from={chatty}", "--dry-run"]
    assert "at most 10:00" in script(*flags).stdout and "at most" not in script(*flags, "--steps=9").stdout


@pytest.mark.full
def test_one_endless_dialogue_gives_no_questions_and_the_run_still_ends(tune):
    turns = [{"role": role, "content": f"room {n}"} for n in range(200) for role in ("user", "assistant")]
    result = tune([{"messages": turns}], context=128)
    assert result.steps < 200 and result.learned is None and list(result.comparison.after) == ["general"]


@pytest.mark.full
def test_replay_cannot_change_within_a_run(tune, stopper, heard):
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(2))
    tune(replay=0.5, steps=1, monitor=heard)
    assert (
        "was being trained with --replay 0.25" in heard.notes and len(read_runs(Checkpoint(Path("model.uleat")))) == 2
    )


@pytest.mark.full
def test_the_command_shows_the_table_and_replies_as_text(script, jsonl, chatty):
    rows = jsonl("rows.jsonl", [row | {"prompt": row["prompt"] + "\x1b[2J"} for row in FACTS])
    flags = ["train", f"--data={rows}", f"--from={chatty}", "--lora=8"]
    lines = [" ".join(line.split()) for line in script(*flags).stdout.splitlines()]
    assert {"Before After", "Trained answers right, of 8 0 8", "Wanted Rome", "After Rome"} <= set(lines)
    assert "\x1b" not in "".join(lines)
    printed = json.loads(script(*flags, "--model=other.uleat", "--json").stdout)
    assert printed["learned"] and printed["comparison"]["after"]["trained"] == {"right": [True] * 8, "f1": 1}


@pytest.mark.parametrize(
    ("after", "kind", "words"),
    [("11100", "converged", "kept 3 of the 4"), ("11001", "forgot", "lost 2 of the 4")],
)
def test_only_answers_that_it_had_count_as_kept(after, kind, words):
    sides = [{"general": Marks([mark == "1" for mark in marks])} for marks in ("11110", after)]
    config = TrainConfig(length=Length("steps", 9), batch=1, lr=0.001)
    run = Run(config, "", step=9, finished=True, learned=True, comparison=Comparison(None, sides[0], None, sides[1]))
    verdict = verdict_of(run, 300)
    assert verdict.kind == kind and words in verdict.text


@pytest.mark.full
def test_a_long_system_text_is_computed_once_and_does_not_count_towards_a_step(tune, pause, monkeypatch, heard):
    def config(result):
        return read_runs(Checkpoint(Path(result.model)))[-1].config

    monkeypatch.setattr(prefixes, "USUAL_HEAD", 8)
    monkeypatch.setattr(sizing, "FINE_TUNING", dataclasses.replace(sizing.FINE_TUNING, step_tokens=128))
    rows = [{"prompt": f"room {n}", "completion": NAMES[n % 4]} for n in range(60)]
    options = {"system": "I see. " * 20, "steps": 6}
    shared = tune(rows, model="shared.uleat", monitor=heard, **options)
    assert "computes what they share once" in heard.notes
    assert config(shared).batch > 2 and config(shared).replay < 0.15 and config(shared).distinct_share < 0.7

    pause(rows, **options)
    tune(rows, **options)
    assert weights_in("model.uleat") == weights_in("shared.uleat")

    monkeypatch.setattr(prefixes, "MOST_DISTINCT", 0)
    plain = tune(rows, model="plain.uleat", **options)
    assert config(plain).distinct_share == 1 and plain.loss == pytest.approx(shared.loss, 1e-4)
    monkeypatch.setattr(prefixes, "MOST_DISTINCT", 0.8)
    tune(rows, model="dropping.uleat", lora_dropout=0.1, batch=4, monitor=heard, **options)
    assert "with dropout or a scan each is computed whole" in heard.notes
