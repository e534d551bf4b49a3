"""However a model file is spoiled, each use of it either works or is refused with a message, and spoils nothing."""

import json
import random
import signal
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import uzaleat
from tests.modelfile.mangling import ABSENT, ODD_VALUES, Parts, places, put
from uzaleat.cli.files import info
from uzaleat.errors import OptionError
from uzaleat.modelfile import container

MODEL = Path("model.uleat")
pytestmark = pytest.mark.usefixtures("here")


class OneStep(uzaleat.Monitor):
    """Stops a run, which a spoiled file may have made very long."""

    def progress(self, progress):
        signal.raise_signal(signal.SIGTERM)


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory, notes):
    """A file with something in each of its histories."""
    with chdir(tmp_path_factory.mktemp("unfinished")), pytest.raises(KeyboardInterrupt):
        path = MODEL.resolve()
        sizes = {"hidden": 16, "layers": 1, "context": 16, "vocab": 270, "batch": 2}
        uzaleat.train(notes, steps=9, sample_every=1, max_tokens=2, threads=1, monitor=OneStep(), **sizes)
    return path


def refusals(notes):
    """Of info, generate, chat and resume."""

    def show_info():
        for flags in [], ["--json"]:
            shown = CliRunner().invoke(info, flags, catch_exceptions=False).output
        json.loads(shown)

    def talk():
        with uzaleat.load(threads=1) as model:
            model.generate("The кот", max_tokens=2)
            model.chat("Be kind", max_tokens=2).reply("Hi").finish()

    def resume():
        with suppress(KeyboardInterrupt):
            uzaleat.train(notes, threads=1, sample_every=0, monitor=OneStep())
        uzaleat.load().info()

    before, found = hash(MODEL.read_bytes()), []
    for use in show_info, talk, resume:
        try:
            use()
        except uzaleat.UzaleatError as error:
            assert not isinstance(error, OptionError)
            assert len(str(error)) < 20_000
            assert hash(MODEL.read_bytes()) == before
            found.append(str(error))
    if (earlier := Path("model.1.uleat")).exists():  # the damage made the model look finished
        assert hash(earlier.read_bytes()) == before
        earlier.unlink()
    assert {path.name for path in Path().iterdir()} <= {MODEL.name, "model.last.uleat"}
    return found


def spoil_facts(rng, parts):
    path, value = rng.choice(list(places(parts.facts))), rng.choice(ODD_VALUES)
    put(parts.facts, path, value)
    return path, value


def spoil_tokenizer(rng, parts):
    path, value = rng.choice(list(places(parts.tokenizer))), rng.choice(ODD_VALUES)
    parts.facts["knows_turns"] = True
    put(parts.tokenizer, path, value)
    return path, value


def spoil_tensor(rng, parts):
    name = rng.choice(sorted(parts.tensors))
    old = parts.tensors.pop(name)
    others = [np.full(old.shape, number, np.float32) for number in (np.nan, 3e38, -1)]
    others += [old.astype(np.float16), old.astype(np.int32), old.ravel()[1:], old[None], old[:0]]
    if (choice := rng.randrange(len(others) + 1)) < len(others):
        parts.tensors[name] = others[choice]
    return name, choice


def spoil_bytes(rng, data):
    header_end = 8 + int.from_bytes(data[:8], "little")
    at = rng.randrange(rng.choice([8, header_end, header_end, len(data)]))
    new = rng.choice([rng.randbytes(1), bytes([rng.choice(b'0123456789-e"[{,')])])
    return rng.choice([data[:at], data[:at] + data[at + 1 :], *[data[:at] + new + data[at + 1 :]] * 6])


def test_the_whole_file_is_refused_nothing(unfinished, notes):
    Parts.of(unfinished).save(MODEL)
    assert refusals(notes) == []
    assert uzaleat.load().info()["step"] == 2


@pytest.mark.parametrize("cases", [25, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("spoil", [spoil_facts, spoil_tokenizer, spoil_tensor, spoil_bytes])
def test_random_damage(unfinished, notes, spoil, cases):
    rng, refused = random.Random(cases), 0
    for _ in range(cases if spoil is spoil_facts else cases // 2):
        if spoil is spoil_bytes:
            MODEL.write_bytes(spoil(rng, unfinished.read_bytes()))
        else:
            print(f"{spoil(rng, parts := Parts.of(unfinished))!r:.200}")  # the last is the one that failed
            parts.save(MODEL)
        refused += bool(refusals(notes))
    assert refused >= cases // 5


@pytest.mark.parametrize("cases", [100, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["format-1/lora-unfinished", "format-1/carrying", "format-2/turned", "format-4/lora"])
def test_random_damage_to_the_facts_of_an_earlier_format(name, cases):
    rng, refused = random.Random(cases), 0
    for _ in range(cases):
        parts = Parts.of(Path(__file__).parents[1] / f"fixtures/{name}.uleat")
        parts.facts["runs"][-1]["losses"][2:] = []  # which would draw nearly all the damage
        print(f"{spoil_facts(rng, parts)!r:.200}")
        parts.save(MODEL)
        try:
            CliRunner().invoke(info, catch_exceptions=False)
        except uzaleat.UzaleatError as error:
            refused += 1
            assert "damaged" in str(error)
    assert refused >= cases // 5


RUN = ("runs", 0)
WRONG_FACTS = [
    ((*RUN, "position", "at", 0), 2**60, r"<= 9007199254740992 .*position.at\[0\]"),
    (("sizes", "hidden"), None, "`int`, got `null` .*sizes.hidden"),
    (("sizes", "layers"), 2**30, "--layers must be .* at most 4,096"),
    (("knows_turns",), "no", "`bool`, got `str` .*knows_turns"),
    (("plugin", "language"), "perl", "'perl' .*plugin.language"),
    (("plugin", "place"), "evil.py", "the plugin has a place"),
    (("plugin_files",), ["../state"], "within the plugin's own folder"),
    (("plugin_files",), ["state"], "no tensor 'plugin.state'"),
    ((*RUN, "step"), -1, r">= 0 .*runs\[0\].step"),
    ((*RUN, "step"), True, "`int`, got `bool`"),
    ((*RUN, "seconds"), float("nan"), "`float` >= 0.0 .*seconds"),
    ((*RUN, "loss"), float("inf"), r"`float` <= .*runs\[0\].loss"),
    ((*RUN, "recipe", "data"), [1], r"`str`, got `int` .*data\[0\]"),
    ((*RUN, "losses", 0, "loss"), ABSENT, r"missing required field `loss` .*losses\[0\]"),
    ((*RUN, "position", "at"), [0], "length >= 4"),
    ((*RUN, "recipe", "lr"), -0.1, "--lr must be a number above 0, not -0.1"),
    ((*RUN, "recipe", "batch"), 0, "--batch must be"),
    ((*RUN, "recipe", "optimizer", "kind"), "callback", "of another kind"),
    ((*RUN, "recipe", "length", "amount"), 0, "> 0.0 .*length.amount"),
    ((*RUN, "recipe", "magic"), 1, "unknown field `magic`"),
]


@pytest.mark.parametrize(("path", "value", "message"), WRONG_FACTS, ids=[message for *_, message in WRONG_FACTS])
def test_a_wrong_fact_is_named_on_opening(unfinished, path, value, message):
    put((parts := Parts.of(unfinished)).facts, path, value)
    parts.save(MODEL)
    with pytest.raises(uzaleat.UzaleatError, match=f"model.uleat is damaged: .*{message}"):
        uzaleat.load()


def test_a_setting_of_the_optimizer_that_is_out_of_range_is_refused_on_resuming(unfinished, notes):
    put((parts := Parts.of(unfinished)).facts, (*RUN, "recipe", "optimizer", "settings", "beta2"), 1)
    parts.save(MODEL)
    (refusal,) = refusals(notes)
    assert "adamw.beta2" in refusal


def test_a_file_names_no_log_or_callback_that_a_run_would_act_on(unfinished, notes):
    put((parts := Parts.of(unfinished)).facts, (*RUN, "recipe", "log"), "planted.jsonl")
    put(parts.facts, (*RUN, "recipe", "callbacks"), [{"kind": "callback", "name": "absent"}])
    parts.save(MODEL)
    assert refusals(notes) == []  # which also finds any new file


def write_sparse(table, data_bytes=0, padding=0):
    """A file whose size is only claimed, so that reading it all would show."""
    header = json.dumps({"__metadata__": {"uzaleat.format": "1", "uzaleat.facts": "{}"}} | table).encode()
    with MODEL.open("wb") as file:
        file.write((len(header) + padding).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + padding + data_bytes)


def test_files_past_the_limits_are_refused_unread(unfinished):
    write_sparse({}, padding=2**36)
    with pytest.raises(uzaleat.UzaleatError, match=r"a header of .* the limit is 16,777,216"):
        uzaleat.load()

    empty = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    write_sparse({str(number): empty for number in range(container.MAX_TENSORS + 1)})
    with pytest.raises(uzaleat.UzaleatError, match="65,537 tensors, and the limit is 65,536"):
        uzaleat.load()

    metadata = {"uzaleat.format": "1", "uzaleat.facts": json.dumps(Parts.of(unfinished).facts)}
    huge = {"dtype": "U8", "shape": [2**36], "data_offsets": [0, 2**36]}
    write_sparse({"__metadata__": metadata, "tokenizer": huge}, 2**36)
    with pytest.raises(uzaleat.UzaleatError, match=r"the tokenizer .* the limit is 134,217,728"):
        uzaleat.load()


@pytest.mark.parametrize("part", [1, 2], ids=["pool", "row"])
def test_a_place_outside_the_data_is_refused(unfinished, notes, part):
    put((parts := Parts.of(unfinished)).facts, (*RUN, "position", "at", part), 10**6)
    parts.save(MODEL)
    (refusal,) = refusals(notes)
    assert "place in the data" in refusal


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("model", "continuing_subword_prefix"), "#"),
        (("normalizer",), {"type": "Precompiled", "precompiled_charsmap": "AAAA"}),
        (("model",), {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}),
    ],
    ids=["abort", "panic", "fails in use"],
)
def test_a_tokenizer_that_breaks_its_library_is_damage(unfinished, path, value):
    put((parts := Parts.of(unfinished)).tokenizer["tokenizer"], path, value)
    parts.tokenizer |= {"start_id": 0, "stop_ids": []}
    parts.save(MODEL)
    with pytest.raises(uzaleat.UzaleatError, match="damaged: its tokenizer does not work"):
        uzaleat.load()
