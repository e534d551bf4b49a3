"""`uzaleat check` passes good ops, and finds each kind of wrong result."""

import json

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device, open_vulkan
from uzaleat.authoring.op_trials import OpTrials
from uzaleat.authoring.trials import run_trials


def findings_on(name):
    """As the child process makes them: whether each trial passed, and what it said."""
    (op,) = [op for op in uzaleat.installed_ops() if op.name == name]
    logged = []
    run_trials(OpTrials(op, 2, open_vulkan), lambda finding=None, **_: logged.append(finding))
    return {trial: (ok, detail) for trial, ok, detail in filter(None, logged)}


@pytest.mark.parametrize(
    ("name", "untried"),
    [
        ("sparsemax", []),
        ("mix_in_both", []),
        ("fade_in_both", []),
        ("fade_in_numpy", ["kernel", "shader"]),
        ("mix_in_numpy", ["kernel", "shader"]),
        ("no_gradient", ["kernel", "gradient", "shader"]),
    ],
)
def test_a_good_op_passes(name, untried):
    trials = ["loading", "numpy", "kernel", "gradient", "shader"]
    outcomes = {trial: ok for trial, (ok, _) in findings_on(name).items()}
    assert outcomes == dict.fromkeys(trials, True) | dict.fromkeys(untried)


@pytest.mark.parametrize(
    ("name", "trial", "what"),
    [
        ("no_width", "loading", "lacks the method `width`"),
        ("not_finite", "numpy", "give it an `example`"),
        ("example_unsuited", "numpy", "on its `example`"),
        ("mixes_rows", "numpy", "another result alone than among others"),
        ("kernel_wrong", "kernel", "in row 0, at 12: 0 against"),
        ("state_not_taken", "loading", "the parameter `state` before its tensors"),
        ("state_too_large", "numpy", "262,144 elements at most"),
        ("state_not_updated", "numpy", "must update `state` in place"),
        ("kernel_forgets", "kernel", "when it goes on from a state"),
        ("gradient_wrong", "gradient", "gives `x` a slope of"),
        ("shader_wrong", "shader", "differs from `numpy`"),
    ],
)
def test_a_fault_fails_its_own_trial(name, trial, what):
    failed = {key: detail for key, (ok, detail) in findings_on(name).items() if ok is False}
    assert list(failed) == [trial]
    assert what in failed[trial]


@pytest.mark.parametrize("name", ["softmax", "solve", "while", "my-op"])
def test_a_name_that_no_model_can_call_fails(add_pack, name):
    add_pack("clashing", **{name: "samples.good:MixInC"})
    ok, detail = findings_on(name)["loading"]
    assert (ok, "rename it" in detail) == (False, True)


def test_a_crash_is_a_finding():
    last = uzaleat.check("crashes").findings[-1]
    assert (last.name, last.ok) == ("op kernel", False)
    assert "segmentation fault" in last.detail


def test_a_packs_name_means_its_ops(script):
    verdict = json.loads(script("check", "uzaleat-sparsemax", "--json").stdout)
    assert [one["name"] for one in verdict["findings"] if one["ok"]][:4] == [
        "op loading",
        "op numpy",
        "op kernel",
        "op gradient",
    ]


@pytest.mark.full
def test_a_models_name_means_its_packs_ops_too():
    passed = {finding.name for finding in uzaleat.check("recall", device=chosen_device().index).findings if finding.ok}
    assert passed >= {"op shader", "learning", "comparing"}
