"""Callbacks, and how --set finds its owner."""

import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import uzaleat
from tests.packs.conftest import ROOT
from uzaleat import UzaleatError

pytestmark = pytest.mark.usefixtures("examples")


class Witness(uzaleat.Callback):
    def __post_init__(self):
        self.heard = []

    def on_train_begin(self, trainer):
        self.heard.append(f"begin {trainer.step}")

    def on_step_end(self, step):
        self.heard.append(f"step {step}")

    def on_validation(self, step, result):
        self.heard.append(f"validation {step}")

    def on_log(self, record):
        self.heard.append(f"log {record['step']}" + " val" * ("val_loss" in record))

    def on_save(self, step, path):
        self.heard.append(f"save {uzaleat.load(path).info()['step']}")

    def on_last_step(self):
        self.heard.append("last")

    def on_train_end(self):
        self.heard.append("end")


def test_the_order_of_the_hooks_through_an_interruption(train, stop):
    stop(2, steps=3, eval_every=2, callback=(witness := Witness()))
    train(steps=3, callback=witness)
    assert ", ".join(witness.heard) == (
        "begin 0, step 1, log 1, validation 2, step 2, log 2 val, save 2, last, end, "
        "begin 2, step 3, validation 3, save 3, last, log 3 val, end"
    )


def test_tensorboard_reads_what_the_log_has(train, logged):
    result = train(callback="tensorboard", settings={"logdir": "secret-folder"}, log="log.jsonl")
    (path,) = Path("secret-folder/model").iterdir()
    values = [(event.step, one) for event in EventFileLoader(str(path)).Load() for one in event.summary.value]
    for key in ("loss", "grad_norm"):
        shown = {
            step: memoryview(one.tensor.tensor_content).cast("f").tolist() or one.tensor.float_val
            for step, one in values
            if one.tag == key
        }
        assert {step: value[0] for step, value in shown.items()} == pytest.approx(dict(enumerate(logged(key), 1)))
    assert "--callback tensorboard" in result.command
    assert not re.search(b"tensorboard|secret-folder|log.jsonl", Path("model.uleat").read_bytes())


def test_the_example_in_the_docs_logs_and_ends_its_run(here, english, capsys):
    Path("notes.txt").write_text(english[:12_000])
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/callback-packs.md").read_text(), re.S)[1], {})
    steps, reason = capsys.readouterr().out.split(maxsplit=1)
    (run,) = uzaleat.load("enough.uleat").info()["runs"]
    assert 1 < int(steps) == run["step"] == run["validations"][-1]["step"] == run["losses"][-1]["step"] < 200
    assert run["finished"] and run["stopped"] == reason.strip() == "the loss is below 5.0"


def test_wrappers_and_ordering_are_pluggys(train, logged):
    heard = []

    class Outer(uzaleat.Callback):
        @uzaleat.hookimpl(wrapper=True)
        def on_step_end(self, trainer):
            heard.append("before")
            yield
            heard.append("after")
            trainer.log(largest=max(abs(x).max() for x in trainer.weights().values()), endless=float("inf"))

    class First(uzaleat.Callback):
        @uzaleat.hookimpl(tryfirst=True)
        def on_step_end(self):
            heard.append("first")

    class Usual(uzaleat.Callback):
        def on_step_end(self):
            heard.append("usual")

    train(steps=1, callback=[Usual(), First(), Outer()], log="log.jsonl")
    assert heard == ["before", "first", "usual", "after"]
    assert logged("largest")[0] > 0 and '"endless": null' in Path("log.jsonl").read_text()


@pytest.mark.full
@pytest.mark.parametrize(
    "hook",
    [
        "def on_step_end(self, step): 1 / (3 - step)",
        "def on_step_end(self, trainer, step=None, other=0): 1 / (3 - step)",
        "def on_log(self, record): 1 / (3 - record['step'])",
        "@hookimpl(wrapper=True)\n def on_step_end(self, step): 1 / (3 - step); yield",
    ],
)
def test_a_failure_costs_no_step(train, odd, weight_bits, hook):
    odd("callbacks", f"class Odd(Callback):\n {hook}")
    with pytest.raises(
        UzaleatError, match=r"callback odd of the pack odd.*ZeroDivision.*\n.*odd.py:\d.*\nThe run is saved"
    ):
        train(callback="odd")
    assert uzaleat.load().info()["step"] == 3
    train()
    train(model="whole.uleat")
    assert weight_bits() == weight_bits("whole.uleat")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def on_step_ends(self): pass", "on_step_ends, which is no hook; did you mean on_step_end"),
        ("def on_log(self, numbers): pass", "gives on_log the argument numbers; it can take only: trainer, record"),
        ("def on_log(self, **numbers): pass", "gives on_log the argument numbers"),
        ("def on_train_begin(self, trainer): trainer.log(loss=0)", "logs `loss` itself"),
        ("def step_end(self): pass", "has no hook"),
        ("def on_log(self): yield", "both a `yield` and"),
        ("def on_train_begin(self): raise OSError('no server')", "no server"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(train, odd, heard, body, message):
    odd("callbacks", f"class Odd(Callback):\n {body}")
    with pytest.raises(UzaleatError, match=f"the callback odd of the pack odd.* {message}"):
        train(callback="odd", monitor=heard)
    assert not heard.steps


def test_a_setting_goes_to_the_model_first_and_its_owners_name_settles_a_tie(train, odd, heard, logged):
    fields = "heads: int = 0\n momentum: float = 0\n loud: bool = False"
    hook = "def on_step_end(self, trainer): trainer.log(heads=self.heads, momentum=self.momentum, loud=self.loud)"
    odd("callbacks", f"class Odd(Callback):\n {fields}\n {hook}")
    options = {"callback": "odd", "optimizer": "sgd", "steps": 1, "log": "log.jsonl"}
    with pytest.raises(UzaleatError, match=r"--set momentum could mean sgd\.momentum or odd\.momentum"):
        train(settings={"momentum": 0.5}, **options)
    train(settings={"heads": "2", "odd.heads": "7", "odd.momentum": "0.25", "loud": "true"}, monitor=heard, **options)
    assert [logged(key) for key in ("heads", "momentum", "loud")] == [[7], [0.25], [1]]
    assert uzaleat.load().info()["settings"]["heads"] == 2 and "--set heads is the model's setting" in heard.notes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"momentun": 1}, r"no setting 'momentun'; it has dropout, heads, muon\.beta1"),
        ({"iterations": "2.5"}, "muon.iterations cannot be '2.5'"),
        ({"momentum": "nan"}, "finite"),
        ({"beta2": 1}, "muon.beta2 cannot be 1"),
    ],
)
def test_a_wrong_setting_is_refused(train, settings, message):
    with pytest.raises(UzaleatError, match=message):
        train(optimizer="muon", settings=settings)
