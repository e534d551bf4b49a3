"""`uzaleat check` passes good families, and finds each kind of fault."""

import pytest

import uzaleat
from tests.packs.conftest import ROOT
from uzaleat.authoring.family_trials import FamilyTrials
from uzaleat.authoring.trials import Bench, run_trials
from uzaleat.options import ComputeOptions
from uzaleat.packs import find

TRIALS = ["loading", "config", "round_trip", "settings", "gguf"]
FAMILY = """
from uzaleat.interop import Family, Stored

OPTIONS = {
    "hidden": ("hidden_size", 64),
    "layers": ("num_hidden_layers", 2),
    "vocab": ("vocab_size", 512),
    "context": ("max_position_embeddings", 128),
    "heads": ("num_attention_heads", 2),
}

def read_config(config):
    config.expect("hidden_act", "gelu_pytorch_tanh")
    return {ours: config.get(theirs, default) for ours, (theirs, default) in OPTIONS.items()}

def write_config(values):
    return {theirs: values[ours] for ours, (theirs, _) in OPTIONS.items()} | {"hidden_act": "gelu_pytorch_tanh"}

def stored(name):
    outside = {"embed": "model.embed_tokens", "head": "lm_head"}
    return Stored(outside.get(name, f"model.{name}") + ".weight", transposed=name != "embed")

FAMILY = Family(
    arch="net",
    read_config=read_config,
    write_config=write_config,
    stored=stored,
    prefix="model.",
)
"""
SCAFFOLD = (ROOT / "template/templates/family/source.py").read_text().replace("{{ pack.entry }}", "net")
MODEL = (ROOT / "template/models/forward.gutr").read_text()


@pytest.fixture
def findings_on(plant, tmp_path):
    def findings_on(family, model=MODEL):
        """As the child process makes them: whether each trial passed, and what it said."""
        package = tmp_path.name  # a new one for each test, since this process imports it
        entries = {"families": {"net": f"{package}:FAMILY"}, "models": {"net": f"{package}:net.gutr"}}
        plant("net", entries, {f"{package}/__init__.py": family, f"{package}/net.gutr": model})
        logged = []
        trials = FamilyTrials(find("family", "net"), Bench(ComputeOptions(threads=1), tmp_path, print))
        run_trials(trials, lambda finding=None, **_: logged.append(finding))
        return {trial: (ok, detail) for trial, ok, detail in filter(None, logged)}

    return findings_on


@pytest.mark.parametrize(
    ("good", "bad", "trial", "what"),
    [
        ('arch="net"', 'arch="absent"', "loading", "no model called 'absent'"),
        ('"vocab": ("vocab_size", 512),', "", "config", "no whole number for vocab"),
        ("config.get(theirs, default)", "config.values[theirs]", "config", "KeyError"),
        ('"heads": (', '"hats": (', "config", "hats"),
        ('f"model.{name}"', '"model"', "config", "gives both layers.0.qkv and layers.0.out"),
        ("stored=stored", "stored=str", "config", "must give a Stored"),
        ("values[ours]", "values[theirs]", "round_trip", "KeyError"),
        ('"num_hidden_layers", 2', '"hidden_act", 2', "round_trip", "hidden_act"),
        ('| {"hidden_act": "gelu_pytorch_tanh"}', '| {"num_hidden_layers": 1}', "round_trip", "layers went from 2"),
        ('| {"hidden_act": "gelu_pytorch_tanh"}', '| {"num_attention_heads": 2}', "settings", "heads went from 4"),
    ],
)
def test_a_fault_fails_its_own_trial(findings_on, good, bad, trial, what):
    assert good in FAMILY
    failed = {name: detail for name, (ok, detail) in findings_on(FAMILY.replace(good, bad)).items() if ok is False}
    assert list(failed) == [trial]
    assert what in failed[trial]


def test_a_shape_that_the_config_leaves_out_is_found(findings_on):
    ok, detail = findings_on(FAMILY, 'wide = setting("wide", 4);\n' + MODEL.replace("4 * H", "wide * H"))["settings"]
    assert (ok, "on its own export" in detail) == (False, True)


@pytest.mark.parametrize(
    ("writing", "outcomes"),
    [("write_config=write_config,", [True, True, True, True, None]), ("", [True, True, None, None, None])],
)
def test_a_good_family_passes_even_with_no_export(findings_on, writing, outcomes):
    findings = findings_on(FAMILY.replace("write_config=write_config,", writing))
    assert {name: ok for name, (ok, _) in findings.items()} == dict(zip(TRIALS, outcomes, strict=True))


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (("", ""), None),
        (('"blk.*.attn_q_norm"', '""'), "no place for this model's model.layers.0.self_attn.query_norm.weight"),
        (('"blk.*.attn_q_norm"', '"blk.*.attn_k_norm"'), "two tensors the name blk.0.attn_k_norm.weight"),
    ],
)
def test_a_family_of_tables_is_also_tried_in_gguf(findings_on, monkeypatch, change, fault):
    monkeypatch.setattr(FamilyTrials, "OTHERS", ("gguf",))
    assert change[0] in SCAFFOLD
    findings = findings_on(SCAFFOLD.replace(*change), (ROOT / "template/models/family.gutr").read_text())
    assert [ok for ok, _ in findings.values()] == [True, True, True, not fault]
    assert (fault or "tensors") in findings["gguf"][1]


@pytest.mark.full
@pytest.mark.parametrize("name", [entry.name for entry in uzaleat.installed("family") if "unified" not in entry.name])
def test_a_built_in_family_passes(name):
    findings = uzaleat.check(name, threads=1).findings
    assert not [finding for finding in findings if finding.ok is False]
    passed = {finding.name for finding in findings if finding.ok}
    assert passed | {"family gguf"} >= {f"family {trial}" for trial in TRIALS}
