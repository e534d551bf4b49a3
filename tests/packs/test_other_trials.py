"""`uzaleat check` passes good optimisers, objectives, callbacks, readers and exporters, and finds their faults."""

import tomllib

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.packs.conftest import ROOT
from uzaleat.authoring import training_trials
from uzaleat.authoring.child import TRIALS
from uzaleat.authoring.trials import Bench, run_trials
from uzaleat.options import ComputeOptions
from uzaleat.packs import KINDS, find

CLASSES = {
    "optimizer": "Lion",
    "objective": "Focal",
    "callback": "LargestWeight",
    "reader": "Fortunes",
    "exporter": "Safetensors",
}
EXAMPLES = [path.parent for kind in CLASSES for path in sorted(ROOT.glob(f"examples/{kind}s/*/pyproject.toml"))]
HOOK = "        if step > 1"  # the first line of the callback's
SHUFFLING = """
    def transform(self, batch, random):
        targets = __import__("numpy").where({}.random(len(batch.targets)) < 0.2, -1, batch.targets)
        return type(batch)(batch.inputs, targets, batch.bounds)

    def loss("""


@pytest.fixture
def device():
    return chosen_device().index


@pytest.fixture
def findings(tmp_path, here):
    def findings(kind, name, device=None):
        """As the child process makes them: whether each trial passed, and what it said."""
        logged = []
        (folder := tmp_path / f"bench-{name}").mkdir()
        trials = TRIALS[kind](find(kind, name), Bench(ComputeOptions(threads=1, device=device), folder, print))
        run_trials(trials, lambda finding=None, **_: logged.append(finding))
        return {trial: (ok, detail) for trial, ok, detail in filter(None, logged)}

    return findings


@pytest.fixture
def edited(plant, tmp_path, findings):
    def edited(kind, good, bad, name="mine", device=None):
        """The findings on the scaffold of that kind, with one edit."""
        source = (ROOT / "template/templates" / kind / "source.py").read_text("utf-8")
        assert good in source
        module = tmp_path.name  # a new one for each test, since this process imports it
        entries = {KINDS[kind].plural: {name: f"{module}:{CLASSES[kind]}"}}
        plant("mine", entries, {f"{module}.py": source.replace(good, bad)})
        return findings(kind, name, device)

    return edited


def failures(findings):
    return {trial: detail for trial, (ok, detail) in findings.items() if ok is False}


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "good", "bad", "trial", "what"),
    [
        ("optimizer", "beta1: float = 0.9", "beta1: float", "loading", "as default"),
        ("optimizer", "0 <= self.beta2", "0 <= self.beta3", "running", "AttributeError"),
        ("optimizer", '{"momentum": momentum}', '{"moment": momentum}', "running", "moment"),
        ("optimizer", "value - weight.lr", "value + weight.lr", "learning", "did not fall"),
        ("optimizer", "factor = 0.3", "factor = 0.0003", "learning", "did not fall"),
        ("optimizer", "(sign +", "(sign * (1 + __import__('random').random()) +", "resuming", "other weights"),
        ("objective", "NextToken", "Objective", "loading", "must be a subclass"),
        ("objective", "* nats", "* -nats", "learning", "did not fall"),
        ("objective", "\n    def loss(", SHUFFLING.format("__import__('numpy').random"), "resuming", "other weights"),
        ("callback", "on_step_end", "on_step_ends", "running", "on_step_end"),
        ("callback", HOOK, "        self.seen = 1 if step == 1 else self.seen + 1\n" + HOOK, "resuming", "seen"),
        ("reader", "return texts", "return []", "rows", "must write a file"),
        ("reader", "utf-8-sig", "ascii", "rows", "cannot be read"),
        ("reader", "utf-8-sig", "latin-1", "rows", "as row 3"),
        ("reader", "yield text", "yield text\n            path.write_text('')", "rows", "second call"),
        ("reader", "yield text", "yield text\n            yield 'more'", "rows", "'more' as row 4"),
        ("exporter", "(Exporter)", "", "loading", "no subclass"),
        ("exporter", '"stop_ids"', '"stops"', "writing", "stops"),
        ("exporter", "values.astype", "values.T.astype", "weights", "other values"),
        ("exporter", '"shape": shape', '"shape": [math.prod(shape)]', "weights", "the shape"),
        ("exporter", "header[name]", "header[name.upper()]", "weights", "lacks the weight"),
        ("exporter", "2 if model", "None if model", "quantizing", "TypeError"),
    ],
)
def test_a_fault_fails_its_own_trial(edited, kind, good, bad, trial, what):
    failed = failures(edited(kind, good, bad))
    assert list(failed) == [trial]
    assert what in failed[trial]


@pytest.mark.parametrize("name", ["csv", "gz", "CSV", "tar.mine"])
def test_a_reader_that_no_file_would_reach_fails(edited, name):
    assert "no file would reach" in failures(edited("reader", "", "", name))["loading"]


def test_rows_that_make_no_records_fail(plant, findings):
    source = """import uzaleat
class Odd(uzaleat.Reader):
    def rows(self, path, encoding):
        return [{"text": "Good."}, uzaleat.UzaleatError("skipped"), {"text": ""}]
    def write_sample(self, path):
        path.write_text("Good.")
        return [{"text": "Good."}, {"text": ""}]
"""
    plant("odd", {"readers": {"odd": "odd_rows:Odd"}}, {"odd_rows.py": source})
    assert list(failures(findings("reader", "odd"))) == ["records"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "good", "bad", "outcomes"),
    [
        ("optimizer", "beta1: float = 0.9", "beta1: float = -1.0", [True, None, None, None, None]),
        ("callback", HOOK, "        trainer.stop('at once')\n" + HOOK, [True, True, None]),
        ("callback", HOOK, "        step == 5 and trainer.stop('later')\n" + HOOK, [True, True, True]),
        ("callback", HOOK, "        open('mine.txt', 'a').close()\n" + HOOK, [True, True, True]),
        ("reader", "def write_sample", "def other", [True, None, None]),
        ("exporter", "def read_weights", "def other", [True, True, None, True]),
    ],
)
def test_what_is_allowed_is_no_fault(edited, here, kind, good, bad, outcomes):
    assert [ok for ok, _ in edited(kind, good, bad).values()] == outcomes
    assert not (here / "mine.txt").exists()


@pytest.mark.full
def test_other_losses_on_the_gpu_fail(findings, monkeypatch, device):
    def train(*data, **options):
        return uzaleat.train(*data, **options | {"lr": 0.1} if "device" in options else options)

    monkeypatch.setattr(training_trials, "train", train)
    assert "and on the CPU" in failures(findings("optimizer", "adamw", device))["comparing"]


@pytest.mark.full
def test_a_fallback_to_the_cpu_fails(edited, plant, device):
    source = (ROOT / "template/templates/op/source.py").read_text("utf-8")
    plant("capping", {"ops": {"capped": "capping_op:Op"}}, {"capping_op.py": source})
    failed = failures(edited("objective", "(logits, targets)", "(ops.capped(logits), targets)", device=device))
    assert list(failed) == ["comparing"]
    assert "falls back" in failed["comparing"]


@pytest.mark.full
@pytest.mark.parametrize(
    "entry", [x for kind in CLASSES for x in uzaleat.installed(kind) if x.pack == "uzaleat"], ids=str
)
def test_a_built_in_passes(findings, entry, device):
    untried = ["weights"] * (entry.kind == "exporter")
    untried += ["quantizing"] * (entry.kind == "exporter" and entry.name not in ("gguf", "ollama"))
    untried += ["rows", "records"] * (entry.kind == "reader")  # their libraries only read, so they write no sample
    others = {trial: one for trial, one in findings(entry.kind, entry.name, device).items() if not one[0]}
    assert {trial: ok for trial, (ok, _) in others.items()} == dict.fromkeys(untried), others


@pytest.mark.full
@pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)
def test_an_example_passes(plant, folder, device):
    points = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]
    entries = {group.removeprefix("uzaleat."): names for group, names in points.items()}
    plant("example", entries, {path.name: path.read_text("utf-8") for path in folder.glob("*.py")})
    verdict = uzaleat.check("example", threads=1, device=device)
    assert [one for one in verdict.findings if not one.ok and one.name != "exporter quantizing"] == []
    assert {one.name.partition(" ")[0] for one in verdict.findings} == {folder.parent.name.removesuffix("s")}
