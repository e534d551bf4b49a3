"""`train --freeze`."""

import json
import shlex
import subprocess

import pytest
from safetensors.numpy import load_file

import uzaleat
from tests.gpu.conftest import device as device
from tests.gpu.conftest import trusted as trusted
from tests.models.roster import EXAMPLES
from uzaleat import UzaleatError
from uzaleat.training.plan.weight_names import MAX_LISTED, listed

PATTERNS = ["embed", "layers.?.mlp.*"]
FROZEN = {"embed", "layers.0.mlp.blend", "layers.0.mlp.up", "layers.0.mlp.down"}


@pytest.fixture
def tune(here, trained, other_notes):
    usual = {"from_": trained, "freeze": PATTERNS, "steps": 6, "weight_decay": 0.5, "sample_every": 0, "threads": 1}
    return lambda **options: uzaleat.train(other_notes, **usual | options)


@pytest.fixture
def unmoved(weight_bits, trained):
    def unmoved(start=trained):
        return {name.removeprefix("weights.") for name, _ in weight_bits().items() & weight_bits(start).items()}

    return unmoved


def test_exactly_the_weights_that_match_keep_their_bits(tune, unmoved, heard):
    tune(monitor=heard)
    assert unmoved() == FROZEN
    assert "Frozen: embed, layers.0.mlp.blend, layers.0.mlp.up, layers.0.mlp.down.\n" in heard.notes


def test_a_new_model_keeps_its_first_values(train, unmoved):
    train(model="first.uleat", freeze="embed", steps=1)
    train(freeze="embed")
    assert unmoved("first.uleat") == {"embed"}


def test_a_run_resumes_with_its_patterns_and_holds_no_state_for_them(tune, stopper, weight_bits):
    whole = tune(model="whole.uleat")
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(3))
    with_state = {name.removeprefix("optimizer.mean.") for name in load_file("model.uleat") if ".mean." in name}
    assert with_state == {name.removeprefix("weights.") for name in weight_bits()} - FROZEN
    assert tune(freeze=None).command == whole.command
    assert weight_bits() == weight_bits("whole.uleat")


def test_other_patterns_begin_a_new_run_and_a_later_run_is_free(tune, stopper, heard, unmoved):
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(3))
    tune(freeze="embed", monitor=heard)
    assert "was being trained with --freeze embed --freeze 'layers.?.mlp.*', so a new run" in heard.notes
    assert unmoved() == {"embed"}
    tune(freeze=None)
    assert not unmoved()


def test_the_command_and_the_config_repeat_it(tune, script, weight_bits):
    script(*shlex.split(tune(write_config="run.toml").command)[1:])
    uzaleat.train(config="run.toml", model="configured.uleat")
    assert weight_bits("repeat.uleat") == weight_bits("configured.uleat") == weight_bits()
    assert "--freeze embed --freeze 'layers.?.mlp.*'" in uzaleat.load().info()["runs"][0]["command"]


def test_under_lora_a_matrix_that_matches_does_not_change(tune, unmoved, here):
    tune(lora=2, freeze="*.up")
    (here / "model.uleat").rename("lora.uleat")
    uzaleat.import_model("lora.uleat")
    assert "layers.0.mlp.up" in unmoved()
    assert "layers.0.mlp.down" not in unmoved()


@pytest.mark.full
def test_the_memory_plan_counts_no_gradient_or_state_for_them(script, notes):
    """Each in a process of its own, since a forecast includes what its process holds."""
    flags = ["--hidden=512", "--layers=2", "--context=8", "--batch=1", "--vocab=300", "--steps=1", "--threads=1"]
    runs = (
        script("train", f"--data={notes}", "--dry-run", "--json", *flags, *more) for more in ([], ["--freeze=layers.*"])
    )
    whole, part = (json.loads(run.stdout) for run in runs)
    assert whole["peak_mb"] - part["peak_mb"] > 8 * whole["parameters"] / 2**20


@pytest.mark.parametrize(
    ("freeze", "message"),
    [
        (["embed", "heads"], "'heads' matches no weight. The weights are: embed, .*layers.0.mlp.up.*head"),
        ("layers.0", r"a pattern must match a whole name, as 'layers.0\*' does"),
        (["[a-h]*", "[i-z]*"], "leaves no weight to learn; let some of these stay free: embed, "),
        ("", "must be a pattern"),
        ([3], "must be a pattern"),
    ],
)
def test_patterns_that_match_nothing_or_all_are_refused(tune, here, freeze, message):
    with pytest.raises(UzaleatError, match=message):
        tune(freeze=freeze)
    assert not list(here.iterdir())


def test_a_learning_rule_of_a_models_own_refuses_it(train):
    with pytest.raises(UzaleatError, match="--freeze would do nothing"):
        train(plugin=EXAMPLES / "gutr" / "reservoir.gutr", freeze="*", lr=0.01, seed=0)


def test_names_are_joined_by_their_first_number():
    names = [f"l.{n}.w2" for n in (0, 1, 2, 5, 10, 11)] + ["l.3.b", "l.07.b", "head", "head"]
    assert listed(names) == "l.{0..2,5,10..11}.w2, l.3.b, l.07.b, head"
    assert listed("w" * n for n in range(1, MAX_LISTED + 4)).endswith("w and 3 more")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("layers.{0..1,10}.mlp.up", "layers.{0..1,10}.mlp.up"),
        ("layers.{9..999999999}.mlp.u?", "layers.{9..10}.mlp.up"),
        ("*{1,3}*.up", "layers.{1,3}.mlp.up"),
    ],
)
def test_numbers_in_braces_match_as_they_are_listed(train, heard, pattern, names):
    train(layers=11, steps=1, freeze=pattern, monitor=heard)
    assert f"Frozen: {names}.\n" in heard.notes


def test_they_keep_their_bits_on_a_vulkan_device(tune, unmoved, trusted):
    assert tune(device=trusted, steps=2).gpu_calls
    assert unmoved() == FROZEN


@pytest.mark.full
@pytest.mark.parametrize("sync_every", [1, 2])
def test_they_keep_their_bits_in_a_cluster_of_three(here, script_path, trained, other_notes, unmoved, sync_every):
    """A third of three times a number is not always that number."""
    flags = [f"--data={other_notes}", f"--from={trained}", *(f"--freeze={pattern}" for pattern in PATTERNS)]
    flags += ["--cluster", f"--sync-every={sync_every}", "--steps=4", "--sample-every=0"]
    subprocess.run([script_path.with_name("mpiexec"), "-n", "3", script_path, "train", *flags], check=True, timeout=200)
    assert unmoved() == FROZEN
