"""--lora-alpha, --lora-targets and --lora-dropout."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import uzaleat
from uzaleat import UzaleatError
from uzaleat.cli.files import info
from uzaleat.cli.train import train

PROBE = list(range(40, 60))
UNUSUAL = {"lora_alpha": 12, "lora_targets": "q_proj,v_proj", "lora_dropout": 0.3}


@pytest.fixture(scope="module")
def base(tmp_path_factory, notes):
    path, sizes = tmp_path_factory.mktemp("base") / "base.uleat", {"hidden": 32, "layers": 2, "context": 32}
    uzaleat.train(notes, model=path, arch="llama", vocab=300, steps=5, sample_every=0, threads=1, **sizes)
    return path


@pytest.fixture
def tune(here, base, other_notes):
    usual = {"from_": base, "lora": 4, "steps": 4, "batch": 2, "sample_every": 0, "threads": 1}
    return lambda **options: uzaleat.train(other_notes, **usual | options)


def adapted(path="model.uleat"):
    return {name.removeprefix("weights.").removesuffix(".weight:left") for name in load_file(path) if ":left" in name}


def test_the_defaults_spelled_out_change_no_bit(tune, weight_bits):
    assert "--lora-" not in tune().command
    tune(model="spelled.uleat", lora_alpha=4, lora_targets="all-linear", lora_dropout=0)
    assert weight_bits("spelled.uleat") == weight_bits()
    tune(model="dropped.uleat", lora_dropout=0.5)
    assert weight_bits("dropped.uleat") != weight_bits()


def test_the_change_is_scaled_by_alpha_over_the_rank_and_nothing_is_dropped_in_use(tune, base):
    tune(lr=0.02, **UNUSUAL)
    uzaleat.import_model("model.uleat", model="merged.uleat")
    own, name = load_file("model.uleat"), "weights.model.layers.1.self_attn.v_proj.weight"
    change = 12 / 4 * own[f"{name}:left"] @ own[f"{name}:right"]
    assert np.abs(change).max() > 0.01
    np.testing.assert_allclose(load_file("merged.uleat")[name], own[name] + change, atol=1e-6)
    np.testing.assert_allclose(uzaleat.load().logits(PROBE), uzaleat.load("merged.uleat").logits(PROBE), atol=1e-4)


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        ("q_proj, lm_head", {"model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj", "lm_head"}),
        (["1.mlp.up_proj", "embed_tokens"], {"model.layers.1.mlp.up_proj", "model.embed_tokens"}),
        (r".*\.0{1,2}\..*\.(k|v)_proj", {"model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj"}),
    ],
)
def test_a_target_is_the_end_of_a_name_or_a_regular_expression(tune, weight_bits, targets, modules):
    tune(lora_targets=targets, lora_dropout=0.1)
    assert adapted() == modules
    assert all(values.all() for name, values in load_file("model.uleat").items() if name.endswith(":right"))


def test_they_are_stored_repeated_resumed_and_shown(tune, stopper, weight_bits):
    whole = tune(model="whole.uleat", write_config="run.toml", **UNUSUAL)
    assert "--lora 4 --lora-alpha 12 --lora-targets q_proj --lora-targets v_proj --lora-dropout 0.3" in whole.command
    assert CliRunner().invoke(train, [*shlex.split(whole.command)[2:], "--threads=1"]).exit_code == 0
    uzaleat.train(config="run.toml", model="configured.uleat")
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(2), **UNUSUAL)
    tune()
    assert weight_bits() == weight_bits("whole.uleat") == weight_bits("repeat.uleat") == weight_bits("configured.uleat")
    assert "LoRA of rank 4 (alpha 12, dropout 0.3, on q_proj,v_proj)" in CliRunner().invoke(info).output


def test_only_the_dropout_of_a_lora_can_change(tune, stopper, heard):
    with pytest.raises(KeyboardInterrupt):
        tune(monitor=stopper(2), **UNUSUAL)
    with pytest.raises(UzaleatError, match=r"--lora-alpha is 4, but model\.uleat has a LoRA with an alpha of 12"):
        tune(lora_alpha=4)
    with pytest.raises(UzaleatError, match=r"--lora-targets is q_proj, but model\.uleat has a LoRA of q_proj,v_proj"):
        tune(lora_targets="q_proj")
    tune(lora_dropout=0, monitor=heard)
    assert "with --lora-dropout 0.3, so a new run goes on" in heard.notes
    assert (uzaleat.load().info()["lora_dropout"], uzaleat.load().info()["lora_alpha"]) == (0, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_targets": "q_proj,proj"}, r"'proj' matches no matrix.*model\.layers\.\{0\.\.1\}\.mlp\.up_proj, "),
        ({"lora_targets": "q_proj,"}, "must be names such as"),
        ({"lora_targets": "*_proj"}, "or regular expressions, not '\\*_proj'"),
        ({"lora_targets": 3}, "must be names such as"),
        ({"lora_alpha": 0}, "--lora-alpha must be a number above 0"),
        ({"lora_dropout": 1}, "--lora-dropout must be a number of 0 or more, and at most 0.99"),
        *(
            ({"lora": None, name: value}, "would do nothing, since this run trains no LoRA")
            for name, value in UNUSUAL.items()
        ),
    ],
)
def test_what_cannot_be_meant_is_refused(tune, options, message):
    with pytest.raises(UzaleatError, match=message):
        tune(**options)
    assert not Path("model.uleat").exists()
