import math
from pathlib import Path

import pytest

import uzaleat
from uzaleat.backends.cpu.library import has_bf16


@pytest.mark.parametrize("save_every", ["5m", "0.000001s"])
def test_a_run_that_blows_up_leaves_a_checkpoint_whose_loss_is_finite(here, train, stop, notes, save_every):
    stop(2, steps=50)
    with pytest.raises(uzaleat.UzaleatError, match=r"finite.*lower --lr"):
        train(steps=50, lr=1e9, weight_decay=1e9, save_every=save_every)
    assert [path.name for path in here.iterdir()] == ["model.uleat"]
    assert math.isfinite(uzaleat.load().evaluate(notes).loss)


def test_weights_that_the_last_step_spoils_are_not_saved(train, jsonl):
    data = jsonl("one.jsonl", [{"text": "Too little to validate on."}])
    train(data)
    before = Path("model.uleat").read_bytes()
    with pytest.raises(uzaleat.UzaleatError, match=r"finite.*lower --lr"):
        train(data, steps=2, lr=2e9, weight_decay=2e9)
    assert Path("model.uleat").read_bytes() == before


OVERFLOWING = """
from pathlib import Path

weight = 1.0

def model_init(): pass
def model_train_step(): return 0.0
def model_generate(): return 0
def model_load(path): pass
def model_save(path): Path(path).write_text(str(weight))
def model_score(losses): losses[:] = weight

def model_train_batch(learning_rate):
    global weight
    loss, weight = weight, float("inf") if learning_rate > 1 else weight
    return loss
"""


def test_nor_are_those_of_a_plugin_that_learns_by_itself(train, jsonl):
    Path("own.py").write_text(OVERFLOWING)
    data = jsonl("one.jsonl", [{"text": "Too little to validate on."}])
    train(data, plugin="own.py")
    before = Path("model.uleat").read_bytes()
    with pytest.raises(uzaleat.UzaleatError, match=r"finite.*lower --lr"):
        train(data, plugin="own.py", steps=1, lr=2)
    assert Path("model.uleat").read_bytes() == before


def test_weights_that_have_blown_up_never_replace_a_sound_checkpoint(train, stop, notes, heard):
    stop(10, steps=60)
    sound = uzaleat.load().evaluate(notes).loss
    assert not stop(30, steps=60, lr=30, save_every="0.000001s").saved
    train(steps=60, lr=0.003, monitor=heard)
    assert "Resuming" in heard.notes
    assert uzaleat.load().evaluate(notes).loss < sound


def test_a_model_that_ended_in_ruins_is_not_trained_further(train, notes, typed, models):
    ruined = train(steps=20, lr=30)
    before = models()
    with pytest.raises(uzaleat.UzaleatError, match="blew up at --lr 30") as error:
        train(steps=20, lr=0.003)
    assert models() == before
    typed(str(error.value).splitlines()[-1].strip())
    assert uzaleat.load("model-2.uleat").evaluate(notes).loss < math.log(300) < ruined.loss


def planted(here, line):
    text = f"""fn forward(tokens) {{
        x = embedding(param("embed", [V, H], std = 1), tokens);
        {line}
        return matmul(x, param("head", [H, V]));
    }}"""
    (here / "planted.gutr").write_text(text)
    return "planted.gutr"


@pytest.mark.parametrize("line", ["x = x / is_training();", 'x *= param("gain", [H], fill = 1) / is_training();'])
def test_a_loss_that_is_bad_only_outside_training_names_its_op(here, train, line):
    with pytest.raises(uzaleat.NotFiniteError, match=r"(?s)validation failed after step 2,.*planted.gutr:3") as caught:
        train(plugin=planted(here, line), steps=4, eval_every=2)
    assert caught.value.diagnosis.op == "divide"
    (failed,) = [one for one in uzaleat.check("planted.gutr").findings if one.ok is False]
    assert "planted.gutr:3" in failed.detail


@pytest.mark.skipif(not has_bf16(), reason="this CPU has no half precision")
def test_a_short_run_in_half_does_not_hide_a_bad_gradient(here, train):
    with pytest.raises(uzaleat.NotFiniteError, match="the gradient of `sqrt`") as caught:
        train(plugin=planted(here, 'x *= sqrt(abs(param("gain", [H], fill = 0)));'), steps=3, precision="half")
    assert "--lr" not in str(caught.value)
    assert not (here / "model.uleat").exists()
