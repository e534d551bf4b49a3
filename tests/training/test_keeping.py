"""A second `train` loses nothing, and `Repeat` makes the same model again."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import uzaleat

MODEL = "model.uleat"


def commands_in(error):
    return [line.strip() for line in str(error.value).splitlines() if line.strip().startswith("uzaleat train")]


@pytest.mark.full
@pytest.mark.parametrize("is_finished", [True, False])
def test_other_data_with_no_model_is_refused_and_each_choice_works(
    train, stop, other_notes, models, typed, is_finished
):
    train() if is_finished else stop(3)
    before = models()
    with pytest.raises(uzaleat.UzaleatError, match=r"model\.uleat exists, and learned from other data") as error:
        train(other_notes)
    assert models() == before

    afresh, further = commands_in(error)
    typed(afresh)
    typed(further)
    assert len(uzaleat.load("other.uleat").info()["runs"]) == 1
    assert len(uzaleat.load().info()["runs"]) == 2
    assert models()["model.1.uleat"] == before[MODEL]


def test_each_earlier_model_is_kept_under_a_number(train, models, heard):
    earlier = []
    for _ in range(3):
        train(monitor=heard)
        earlier.append(models()[MODEL])
    assert models() == dict(zip(["model.1.uleat", "model.2.uleat", MODEL], earlier, strict=True))
    assert "model.uleat as it was is kept as model.2.uleat" in heard.notes


def test_it_is_kept_through_ctrl_c_and_only_once(train, stop, models):
    train()
    finished = models()[MODEL]
    stop(2, steps=9, save_every="0.000001s")
    assert models()["model.1.uleat"] == finished
    stop(4, steps=9)
    train(steps=9)
    assert list(models()) == ["model.1.uleat", MODEL]
    assert models()["model.1.uleat"] == finished


def test_its_last_weights_go_with_it(train, overfit, models):
    train(**overfit)
    before = models()
    train(**overfit | {"steps": 3, "lr": 1e-5})
    assert (models()["model.1.uleat"], models()["model.1.last.uleat"]) == (before[MODEL], before["model.last.uleat"])
    assert "model.last.uleat" not in models()


@pytest.mark.parametrize("change", [{"steps": 3}, {"lr": 0.5}, {"seed": 3}], ids=str)
def test_an_unfinished_run_that_is_sent_another_way_can_still_be_resumed(train, stop, weight_bits, change):
    train(model="straight.uleat")
    stop(3)
    train(**change)
    train(model="model.1.uleat")
    assert weight_bits("model.1.uleat") == weight_bits("straight.uleat")


def test_it_is_kept_on_a_disk_with_no_links(train, models, monkeypatch):
    def link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    train()
    before = models()[MODEL]
    train()
    assert models()["model.1.uleat"] == before != models()[MODEL]


def test_a_run_that_fails_before_its_first_save_changes_nothing(train, models):
    train()
    before = models()
    with pytest.raises(uzaleat.UzaleatError, match="finite"):
        train(lr=2e9, weight_decay=2e9)
    assert models() == before


HISTORIES = {
    "a first run": [{}],
    "a second run": [{}, {"steps": 7, "lr": 0.02}],
    "a third run": [{}, {}, {"seed": 4}],
    "a LoRA on the same file": [{}, {"lora": 2}],
    "a LoRA of another file": [{"model": "base.uleat"}, {"from_": "base.uleat", "lora": 2}],
    "a base that is tuned in place": [{"model": "base.uleat"}, {"from_": "base.uleat"}, {"from_": MODEL}],
    "more of that LoRA": [{"model": "base.uleat"}, *[{"from_": "base.uleat", "lora": 2}] * 2],
}


@pytest.mark.full
@pytest.mark.parametrize("history", HISTORIES)
def test_repeat_makes_the_same_weights_in_a_new_file(train, notes, models, typed, weight_bits, history):
    shutil.copy(notes, "notes.txt")
    for options in HISTORIES[history]:
        result = train("notes.txt", **options)
    before = models()
    typed(result.command)
    assert weight_bits("repeat.uleat") == weight_bits()
    assert before.items() < models().items()

    Path("repeat.uleat").write_text("Another model.")
    typed(stored := uzaleat.load().info()["runs"][-1]["command"])
    assert weight_bits(stored.split()[3]) == weight_bits()


def test_continue_from_leaves_its_file_alone_and_resumes_like_any_run(train, stop, models, weight_bits):
    train(model="first.uleat")
    shutil.copy("first.uleat", "copy.uleat")
    before = models()["first.uleat"]
    stop(2, continue_from="first.uleat")
    train(continue_from="first.uleat")
    train(model="copy.uleat")
    assert weight_bits() == weight_bits("copy.uleat")
    assert models()["first.uleat"] == before

    with pytest.raises(uzaleat.UzaleatError, match="holds no unfinished run from that file"):
        train(continue_from="first.uleat")


def test_a_base_is_known_by_its_content_and_not_its_name(train, stop, heard):
    train(model="a/base.uleat")
    train(model="b/base.uleat", seed=1)
    stop(2, from_="a/base.uleat")
    with pytest.raises(uzaleat.UzaleatError, match="began as another model of that name"):
        train(from_="b/base.uleat")
    Path("a/base.uleat").rename("renamed.uleat")
    train(from_="renamed.uleat", monitor=heard)
    assert "Resuming" in heard.notes


@pytest.mark.full
def test_a_base_that_is_named_again_for_other_data_is_refused_and_each_choice_works(train, other_notes, models, typed):
    train(model="base.uleat")
    tuning = {"from_": "base.uleat", "lora": 2, "model": "mine.uleat"}
    train(**tuning)
    before = models()
    with pytest.raises(uzaleat.UzaleatError, match="learned from other data") as error:
        train(other_notes, **tuning)
    assert models() == before

    for command in commands_in(error):
        typed(command)
    assert [len(uzaleat.load(path).info()["runs"]) for path in ("other.uleat", "mine.uleat")] == [1, 2]


def test_a_fork_and_the_last_weights_do_not_replace_the_models_report(train, overfit):
    train(**overfit)
    train(**overfit | {"steps": 2}, continue_from=MODEL, model="fork.uleat")
    uzaleat.report(MODEL)
    for other in "fork.uleat", "model.last.uleat":
        with pytest.raises(uzaleat.UzaleatError, match="was made from another model"):
            uzaleat.report(other)
