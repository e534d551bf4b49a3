"""`train --from`, with and without LoRA."""

import json
import os
import shlex
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from tests.models.roster import EXAMPLES
from tests.sites import put_on_path, write_metadata
from uzaleat import UzaleatError

PROBE = list(range(40, 60))


@pytest.fixture(scope="module")
def base(tmp_path_factory, notes):
    path = tmp_path_factory.mktemp("base") / "base.uleat"
    uzaleat.train(notes, model=path, arch="llama", hidden=64, layers=1, context=96, vocab=300, steps=40, threads=1)
    return path


@pytest.fixture
def tune(here, base, other_notes):
    def tune(data=other_notes, **options):
        return uzaleat.train(data, **{"from_": base, "steps": 6, "sample_every": 0, "threads": 1} | options)

    return tune


def logits(path="model.uleat"):
    return uzaleat.load(path, threads=1).logits(PROBE)


@pytest.mark.parametrize("lora", [None, 4])
def test_the_default_rate_learns_and_the_base_is_left_alone(tune, base, other_notes, lora, heard):
    before, loss = base.read_bytes(), uzaleat.load(base).evaluate(other_notes).loss
    tune(lora=lora, steps=None, monitor=heard)
    model = uzaleat.load()
    assert model.evaluate(other_notes).loss < loss - 0.05
    assert base.read_bytes() == before
    assert (model.info()["from"], model.info()["lora"], len(model.info()["runs"])) == (base.name, lora, 1)
    assert "too little data" not in heard.warnings


@pytest.mark.parametrize("lora", [None, 4])
def test_it_starts_from_the_base(tune, base, lora):
    tune(lora=lora, steps=1, lr=1e-12)
    np.testing.assert_allclose(logits(), logits(base), atol=1e-5)


def test_merged_logits_equal_base_plus_adapter(tune, base, weight_bits):
    tune(lora=4, lr=0.02)
    assert weight_bits(base).items() < weight_bits().items()
    uzaleat.import_model("model.uleat", model="merged.uleat")
    assert weight_bits("merged.uleat").keys() == weight_bits(base).keys()
    np.testing.assert_allclose(logits("merged.uleat"), logits(), atol=1e-4)
    assert np.abs(logits() - logits(base)).max() > 0.1
    tune(from_="model.uleat", model="again.uleat", lora=2, steps=1, lr=1e-12)
    np.testing.assert_allclose(logits("again.uleat"), logits(), atol=1e-4)


@pytest.mark.parametrize(("lora", "quantize"), [(None, None), (4, None), (4, "int8")])
def test_a_stopped_run_resumes_to_the_same_bits_without_its_base(
    tune, base, here, weight_bits, stopper, lora, quantize
):
    uzaleat.import_model(base, model="copy.uleat", quantize=quantize)
    options = {"from_": "copy.uleat", "lora": lora, "context": 48, "settings": {"dropout": 0.1}}
    whole = tune(model="whole.uleat", **options)
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(3), **options)
    (here / "copy.uleat").unlink()
    assert tune(**options).command == whole.command
    assert weight_bits() == weight_bits("whole.uleat")
    assert uzaleat.load().info()["weights"] == (quantize or "fp32")


def test_the_printed_command_repeats_the_run(tune, script, weight_bits):
    command = shlex.split(tune(lora=2).command)
    script(*command[1:], "--model", "again.uleat")
    assert weight_bits("again.uleat") == weight_bits()


def test_a_finished_adapter_goes_on_learning(tune, heard):
    tune(lora=4)
    before = load_file("model.uleat")
    tune(from_=None, monitor=heard)
    moved = [name for name, values in load_file("model.uleat").items() if not np.array_equal(values, before[name])]
    assert moved
    assert all(name.endswith((":left", ":right")) for name in moved)
    assert "--lora 4" in heard.notes


def test_a_model_file_gains_an_adapter_in_place(tune, base, weight_bits):
    shutil.copy(base, "model.uleat")
    tune(from_=None, lora=4, model="model.uleat")
    assert weight_bits(base).items() < weight_bits().items()
    assert len(uzaleat.load().info()["runs"]) == 2


def test_a_quantised_model_goes_back_to_fp32_to_learn_in_full(tune, base, heard):
    uzaleat.import_model(base, quantize="int8")
    tune(from_=None, steps=1, lr=1e-12, monitor=heard)
    assert "back to fp32" in heard.notes
    assert uzaleat.load().info()["weights"] == "fp32"
    np.testing.assert_allclose(logits(), logits(base), atol=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"from_": None, "lora": 4}, "name them with --from"),
        ({"from_": "absent.uleat"}, "absent.uleat does not exist"),
        ({"hidden": 32}, "--hidden is 32, but .* has 64; leave that out"),
        ({"context": 97}, "--context is 97, but .* has 96"),
        ({"settings": {"heads": 1}}, "heads=1"),
        ({"lora": 0}, "--lora must be"),
    ],
    ids=str,
)
def test_what_cannot_be_is_refused_and_no_file_is_made(tune, here, options, words):
    with pytest.raises(UzaleatError, match=words):
        tune(**options)
    assert not list(here.iterdir())


def test_a_file_that_began_otherwise_is_not_replaced(tune, trained, here):
    tune(lora=4, steps=1)
    before = (here / "model.uleat").read_bytes()
    with pytest.raises(UzaleatError, match=r"--from is .*notes.uleat, but model.uleat exists already"):
        tune(from_=trained)
    with pytest.raises(UzaleatError, match=r"--lora is 2, but model.uleat has a LoRA of rank 4"):
        tune(lora=2)
    with pytest.raises(UzaleatError, match="--from alone trains every weight"):
        tune()
    with pytest.raises(UzaleatError, match="exists already"):
        uzaleat.import_model(trained)
    assert (here / "model.uleat").read_bytes() == before


def test_the_base_cannot_be_where_the_runs_last_weights_go(tune, base):
    shutil.copy(base, "model.last.uleat")
    with pytest.raises(UzaleatError, match=r"its own last weights in model\.last\.uleat; name another --model"):
        tune(from_="model.last.uleat")


def test_a_base_is_the_same_by_another_path(tune, base, heard):
    tune(steps=1)
    tune(steps=1, from_=os.path.relpath(base), monitor=heard)
    assert "a new run goes on" in heard.notes


def test_other_programs_files_get_advice(here):
    for name in ("config.json", "model.safetensors"):
        (here / name).write_text("{}")
    with pytest.raises(UzaleatError, match="for other models, name its folder"):
        uzaleat.import_model("model.safetensors")
    with pytest.raises(UzaleatError, match=f"first run: uzaleat import {here}"):
        uzaleat.report(here)


def test_a_model_with_its_own_learning_rule_is_refused(tune, train):
    train(plugin=EXAMPLES / "gutr" / "reservoir.gutr", model="own.uleat", steps=1)
    with pytest.raises(UzaleatError, match="--from alone needs a model that is only a forward pass"):
        tune(from_="own.uleat")


@pytest.fixture
def parrot(base, tmp_path_factory, monkeypatch):
    """An installed model that comes with the base's weights."""
    site = tmp_path_factory.mktemp("site")
    write_metadata(site, "parrots", "[uzaleat.models]\nparrot = parrots:model.gutr\n")
    (site / "parrots").mkdir()
    (site / "parrots/__init__.py").touch()
    shutil.copy(base, site / "parrots/parrot.uleat")
    put_on_path(monkeypatch, site)
    yield
    sys.modules.pop("parrots", None)


@pytest.mark.parametrize("name", ["parrot", "parrots:parrot"])
def test_an_installed_models_name_stands_for_the_weights_that_it_ships(tune, parrot, weight_bits, stopper, name):
    tune(model="by-file.uleat")
    with pytest.raises(KeyboardInterrupt):
        tune(from_=name, monitor=stopper(3))
    assert f"--from {name} " in tune(from_=name).command
    assert weight_bits() == weight_bits("by-file.uleat")


def test_only_a_folder_that_is_a_checkpoint_hides_an_installed_model(tune, parrot, here, weight_bits, stopper):
    tune(model="by-file.uleat")
    for name in ("parrot", "lstm"):
        (here / name).mkdir()
    with pytest.raises(KeyboardInterrupt):
        tune(from_="parrot", monitor=stopper(3), write_config="parrot/run.toml")
    tune(from_="parrot")
    uzaleat.train(config="parrot/run.toml", model="configured.uleat")
    assert weight_bits() == weight_bits("configured.uleat") == weight_bits("by-file.uleat")
    with pytest.raises(
        UzaleatError, match=r"folder lstm has no config\.json, and the installed model lstm comes with no"
    ):
        tune(from_="lstm", model="other.uleat")
    (here / "parrot/config.json").write_text("{")
    with pytest.raises(UzaleatError, match=r"parrot/config\.json"):
        tune(from_="parrot", model="other.uleat")


def test_an_installed_model_with_no_weights_is_refused_and_a_file_of_its_name_comes_first(tune, base):
    with pytest.raises(UzaleatError, match="lstm comes with no trained weights; `train --arch lstm`"):
        tune(from_="lstm")
    shutil.copy(base, "lstm")
    assert tune(from_="lstm").parameters == uzaleat.load(base).info()["parameters"]


def test_a_dry_run_tells_of_the_adapter_and_writes_nothing(here, base, other_notes, script):
    done = script("train", "--data", other_notes, "--from", base, "--lora", 2, "--dry-run", "--json")
    assert json.loads(done.stdout)["parameters"] > uzaleat.load(base).info()["parameters"]
    assert " learn, on " in done.stderr
    assert not list(here.iterdir())


def test_too_little_data_prints_the_command_that_fine_tunes(train, notes, heard):
    train(monitor=heard, steps=1)
    assert f"uzaleat train --data {notes} --from HuggingFaceTB/SmolLM2-135M-Instruct --lora 8" in heard.warnings
