"""`train --from` with the code of another model."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat import UzaleatError

OLD = """
wide = setting("wide", 2);
gain = setting("gain", 1);
kind = setting("kind", "plain");
gone = setting("gone", true);
fn forward(tokens) {
    x = embedding(param("embed", [V, H], std = 1), tokens);
    for l = 0, L {
        name = "layers." + string(l);
        x += matmul(relu(matmul(x, param(name + ".up", [H, wide * H]))), param(name + ".down", [wide * H, H]));
    }
    x = gain * x * param("scale", [H], fill = 1) + param("bias", [H], fill = 0);
    return matmul(x, param("head", [H, V]));
}
"""
NEW = (
    OLD.replace('"gain", 1', '"gain", 1.0')
    .replace('"kind", "plain"', '"kind", 7')
    .replace('"gone"', '"added"')
    .replace('"bias", [H], fill = 0', '"offset", [H], fill = 0.25')
    .replace('"scale", [H]', '"scale", [1]')
)
IN_PYTHON = """
from uzaleat import ops

class Bigram:
    def model_init(self, hidden_size, vocab_size):
        self.hidden, self.vocab = hidden_size, vocab_size

    def model_forward(self, tokens):
        x = ops.embedding(ops.param("embed", [self.vocab, self.hidden]), tokens)
        return x @ ops.param("head", [self.hidden, self.vocab])
"""
FIVE = """
def model_init(): pass
def model_train_step(): return 1.0
def model_generate(): return 0
def model_save(path): open(path, "w").write("state")
def model_load(): pass
"""
RULE = "fn train_step(input, target, lr) { return mean(cross_entropy(forward(input), target)); }"
TIMED = OLD.replace("x = gain * x", "x = training_step() * 0 + gain * x")
STILL = {"steps": 1, "lr": 1e-60}  # which is 0 in fp32
KEPT = ["embed", "head", *(f"layers.{layer}.{part}" for layer in (0, 1) for part in ("up", "down"))]


@pytest.fixture(scope="module")
def old(tmp_path_factory, notes):
    folder = tmp_path_factory.mktemp("old")
    (folder / "old.gutr").write_text(OLD)
    sizes = {"hidden": 64, "layers": 2, "context": 32, "vocab": 300, "settings": {"wide": 3, "gain": 2}}
    uzaleat.train(notes, model=folder / "old.uleat", plugin=folder / "old.gutr", steps=10, threads=1, **sizes)
    (folder / "old.gutr").unlink()
    before = (folder / "old.uleat").read_bytes()
    yield folder / "old.uleat"
    assert (folder / "old.uleat").read_bytes() == before


@pytest.fixture
def edit(here, old, other_notes):
    def edit(text=NEW, name="new.gutr", **options):
        Path(name).write_text(text)
        usual = {"from_": old, "plugin": name, "steps": 6, "sample_every": 0, "threads": 1}
        return uzaleat.train(other_notes, **usual | options)

    return edit


def weights(path="model.uleat"):
    return {name.removeprefix("weights."): x for name, x in load_file(path).items() if name.startswith("weights.")}


def assert_taken(names, source):
    for name in names:
        np.testing.assert_array_equal(weights()[name], weights(source)[name], name)


def test_weights_that_match_are_taken_and_the_others_start_afresh_and_are_listed(edit, old, heard):
    edit(monitor=heard, **STILL)
    assert_taken(KEPT, old)
    assert (weights()["scale"].tolist(), set(weights()["offset"]), "bias" in weights()) == ([1], {0.25}, False)
    assert "new takes 6 of its 8 weights" in heard.notes
    assert "  New: offset\n  Of another shape, [1] for [64]: scale\n  Dropped: bias\n" in heard.notes
    new, before = uzaleat.load(), uzaleat.load(old)
    assert new.info()["sizes"] == before.info()["sizes"]
    assert new.encode("the statement") == before.encode("the statement")


def test_settings_are_kept_where_they_still_apply(edit, heard):
    edit(monitor=heard, **STILL)
    assert uzaleat.load().info()["settings"] == {"wide": 3, "gain": 2.0, "kind": 7, "added": True}
    assert "It keeps wide=3, gain=2 from before" in heard.notes
    assert "no longer apply: gone." in heard.notes


def test_flags_overrule_sizes_and_settings_and_the_run_repeats(edit, script, heard, weight_bits):
    result = edit(layers=4, context=48, settings={"wide": 1}, monitor=heard, write_config="run.toml")
    assert "New: layers.{2..3}.up, layers.{2..3}.down, offset" in heard.notes
    assert "Of another shape, [64, 64] for [64, 192]: layers.{0..1}.up" in heard.notes
    assert uzaleat.load().info()["sizes"]["context"] == 48
    script(*shlex.split(result.command)[1:])
    uzaleat.train(config="run.toml", model="configured.uleat")
    assert weight_bits("repeat.uleat") == weight_bits("configured.uleat") == weight_bits()


def test_the_same_command_resumes_to_the_same_bits(edit, stopper, weight_bits):
    whole = edit(model="whole.uleat", layers=3)
    with pytest.raises(KeyboardInterrupt):
        edit(monitor=stopper(3), layers=3)
    assert edit(layers=3).command == whole.command
    assert weight_bits() == weight_bits("whole.uleat")


def test_the_language_may_change_and_the_old_code_is_not_needed(edit, old):
    edit(IN_PYTHON, "bigram.py", model="python.uleat", **STILL)
    Path("bigram.py").unlink()
    assert "--arch lstm" in edit(from_="python.uleat", plugin=None, arch="lstm", **STILL).command
    assert_taken(["embed", "head"], old)


def test_a_model_that_gains_a_function_of_its_own_keeps_its_weights(edit, old):
    edit(OLD + RULE)
    assert_taken(weights(old), old)


@pytest.mark.parametrize("own", ["", "fn generate(prompt, max_tokens, temperature, top_p) { return [1]; }"])
@pytest.mark.parametrize("base_has_rule", [False, True])
def test_a_decoder_becomes_an_encoder_with_one_more_token(edit, old, own, base_has_rule):
    edit(OLD + RULE * base_has_rule, model="base.uleat", **STILL)
    edit(NEW + "sect defaults { masked = 0.2; }" + own, from_="base.uleat", **STILL)
    assert uzaleat.load().info()["mask_id"] == len(weights(old)["embed"])
    np.testing.assert_array_equal(weights()["embed"][:-1], weights(old)["embed"])


def test_the_hosts_count_of_steps_is_carried_over_but_is_no_match(edit, heard):
    edit(TIMED, model="timed.uleat", monitor=heard)
    edit(TIMED, from_="timed.uleat", monitor=heard)
    assert weights()["training:step"].tolist() == [12]
    edit(OLD, from_="timed.uleat", model="plain.uleat", monitor=heard)
    assert heard.notes.count("takes 8 of its 8 weights") == 3
    assert "training:step" not in heard.notes
    with pytest.raises(UzaleatError, match="no weight of new has"):
        edit(TIMED, from_="timed.uleat", model="narrow.uleat", hidden=32)
    with pytest.raises(UzaleatError, match=r"The weights are: embed, .*head$"):
        edit(TIMED, from_="timed.uleat", model="frozen.uleat", freeze="absent")


def test_freezing_a_weight_that_starts_afresh_is_warned_of(edit, heard):
    edit(model="kept.uleat", freeze="*.up", monitor=heard, **STILL)
    assert "--freeze" not in heard.warnings
    edit(layers=4, freeze="*.up", monitor=heard, **STILL)
    assert "--freeze holds weights that start afresh, so they stay untrained: layers.{2..3}.up\n" in heard.warnings


@pytest.mark.parametrize(
    ("text", "options"), [(OLD, {"layers": 3}), (OLD, {"settings": {"gain": 5}}), (OLD + RULE, {})]
)
def test_what_needs_the_code_named_says_so(edit, text, options):
    edit(text, model="base.uleat", **STILL)
    with pytest.raises(UzaleatError, match=r"add --plugin new\.gutr to start from the weights that fit$"):
        edit(text, from_="base.uleat", plugin=None, **options)
    edit(text, from_="base.uleat", **options, **STILL)
    assert_taken(KEPT, "base.uleat")


def test_naming_the_code_is_not_advised_for_another_vocabulary(edit):
    with pytest.raises(UzaleatError, match=r"has 300; leave that out$"):
        edit(plugin=None, vocab=400)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_rules_state_is_said_to_be_left_behind_only_if_it_has_any(edit, heard, has_state):
    state = 'assign(param("moment", [1], fill = 0), ones([1])); ' * has_state
    edit(OLD + RULE.replace("return", state + "return"), model="base.uleat", **STILL)
    edit(OLD, from_="base.uleat", monitor=heard, **STILL)
    assert ("left behind" in heard.warnings) == has_state


@pytest.mark.parametrize(("lora", "quantize"), [(2, None), (None, "int8"), (2, "int8")])
def test_a_lora_is_merged_and_int8_goes_back_to_fp32(edit, old, heard, lora, quantize):
    uzaleat.import_model(old, model="base.uleat", quantize=quantize)
    if lora:
        edit(from_=None, plugin=None, model="base.uleat", lora=lora, lr=0.01)
    uzaleat.import_model("base.uleat", model="plain.uleat")
    assert not np.array_equal(weights("plain.uleat")["layers.0.up"], weights(old)["layers.0.up"])
    edit(from_="base.uleat", monitor=heard, **STILL)
    assert_taken(KEPT, "plain.uleat")
    assert "  Dropped: bias\n" in heard.notes


def test_lora_needs_every_weight_to_match(edit, old):
    with pytest.raises(UzaleatError, match=r"has none for scale, offset; leave out --lora.*--freeze"):
        edit(lora=2)
    edit(OLD.replace("relu", "gelu"), lora=2)
    assert_taken(weights(old), old)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": 'import "rnn"; forward = rnn.forward;'}, r"(?s)no weight of new has.*New: rnn.embed.*Dropped: embed"),
        ({"hidden": 32}, r"(?s)no weight of new has.*\[300, 32\] for \[300, 64\]: embed"),
        ({"vocab": 400}, "--vocab is 400, but .* has 300"),
        ({"settings": {"gone": False}}, "new has no setting 'gone'"),
        ({"tt_rank": 3}, "--tt-rank would do nothing"),
        ({"text": FIVE, "name": "five.py"}, "--from gives weights to a forward pass, and five.py has none"),
    ],
)
def test_refusals_write_nothing(edit, here, options, message):
    with pytest.raises(UzaleatError, match=message):
        edit(**options)
    assert not list(here.glob("*.uleat"))


def test_a_base_that_saved_itself_has_no_weights_to_give(edit):
    edit(FIVE, "five.py", from_=None, model="five.uleat", vocab=300, context=8)
    with pytest.raises(UzaleatError, match=r"five\.uleat has no weights by name"):
        edit(from_="five.uleat")


def test_the_old_file_is_never_the_output(edit, old):
    with pytest.raises(UzaleatError, match=f"name a new --model, and give --from {old} to keep the weights"):
        edit(model=old)


def test_a_model_that_saved_state_for_itself_cannot_gain_a_scorer_in_place(edit):
    edit(OLD + RULE.replace("target));", "input));") + "sect defaults { masked = 0.2; }", **STILL)
    records = (f'{{"prompt": "{n}?", "options": ["yes", "no"], "answer": {n % 2}}}\n' for n in range(40))
    Path("choices.jsonl").write_text("".join(records))
    with pytest.raises(UzaleatError, match="this data needs a model that is only a forward pass"):
        uzaleat.train("choices.jsonl", model="model.uleat", steps=1, threads=1)
