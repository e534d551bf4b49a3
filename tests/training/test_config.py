"""--config and --write-config."""

import json
import tomllib
from pathlib import Path

import pytest

import uzaleat
from tests.conftest import TINY
from uzaleat import UzaleatError
from uzaleat.config_file import train_options

FILE = Path("run.toml")
pytestmark = pytest.mark.usefixtures("here")


def options_of(text, **typed):
    FILE.write_bytes(text if isinstance(text, bytes) else text.encode())
    return train_options({"config": FILE, **typed}).given()


@pytest.mark.full
@pytest.mark.parametrize("tuned", [False, True])
def test_a_dry_run_writes_the_config_of_the_very_run(script, notes, trained, tiny_flags, weight_bits, tuned):
    flags = [
        "--data",
        notes,
        "--steps=8",
        "--schedule=cosine",
        *(["--from", trained, "--lora=2"] if tuned else tiny_flags),
    ]
    script("train", *flags, "--dry-run", "--write-config", FILE)
    assert [path.name for path in Path().iterdir()] == [FILE.name]
    lines = FILE.read_text().splitlines()
    assert {'schedule = "cosine"', "steps = 8", "seed = 0  # a default"} <= set(lines)
    assert tuned or any(line.startswith("lr = ") and line.endswith("# the model's default") for line in lines)
    script("train", "--config", FILE)
    script("train", *flags, "--model", "typed.uleat")
    assert weight_bits() == weight_bits("typed.uleat")


def test_a_config_is_never_written_over_other_text(notes):
    uzaleat.forecast(notes, write_config=FILE, steps=2, **TINY)
    uzaleat.forecast(notes, write_config=FILE, steps=2, **TINY)  # the same text
    with pytest.raises(UzaleatError, match="exists already"):
        uzaleat.forecast(notes, write_config=FILE, steps=3, **TINY)
    assert tomllib.loads(FILE.read_text())["steps"] == 2


def test_the_command_that_wrote_one_resumes_and_it_takes_no_other_files_place(train, stop):
    stop(2, write_config=FILE)
    assert train(write_config=FILE).steps == 5
    with pytest.raises(UzaleatError, match="a file of its own"):
        train(model="new.uleat", write_config="new.uleat")


def test_flags_overrule_it(script, notes, other_notes):
    sizes = "".join(f"{name} = {size}\n" for name, size in TINY.items())
    FILE.write_text(
        f"data = '{other_notes}'\ntime = '1h'\nlr = 0.5\ngpu = true\n{sizes}[set]\nheads = 2\ndropout = 0.3\n"
    )
    done = script(
        "train", "--config", FILE, "--data", notes, "--steps=2", "--lr=0.01", "--set=dropout=0", "--no-gpu", "--json"
    )
    command = json.loads(done.stdout)["command"]
    assert all(
        part in command for part in (f"--data {notes} --arch", "heads=2", "dropout=0.0", "--lr 0.01", "--steps 2")
    )
    assert "gpu" not in done.stderr


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        ("arch = 'gpt'", {"plugin": "a.py"}, {"plugin": "a.py"}),
        ("text-key = 't'", {"input_key": "q"}, {"input_key": "q"}),
        ("device = 1\nprecision = 'half'", {"gpu": False}, {}),
        (
            "optimizer = 'a'\nset.a.rate = 1\nset.heads = 2",
            {"optimizer": "b"},
            {"optimizer": "b", "settings": {"heads": 2}},
        ),
        ("set.'adamw.beta1' = 0.5", {"optimizer": "b"}, {"optimizer": "b"}),
    ],
)
def test_a_flag_overrules_what_it_would_contradict(text, typed, expected):
    assert options_of(text, **typed) == expected


@pytest.mark.parametrize(
    "text",
    [
        "data = 'é.txt'\nweight-decay = 0\nfrom = 'a'\n[set]\nmuon.momentum = 0.9",
        '\ufeffdata = ["é.txt"]\r\nweight_decay = 0.0\r\nfrom = "a"\r\n\r\n[set.muon]\r\nmomentum = 0.9  # note\r\n',
        'set = { "muon.momentum" = 0.9 }\ndata = "é.txt"\nweight-decay = 0\nfrom = "a"\n',
    ],
)
def test_each_way_to_type_it_gives_the_same(text):
    assert options_of(text) == {"data": ("é.txt",), "weight_decay": 0, "from_": "a", "settings": {"muon.momentum": 0.9}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "no option 'stpes'; did you mean steps"),
        ("steps = 2.5", "--steps must be a whole number"),
        ("lr = '0.1'", "--lr must be a number"),
        ("gpu = 'no'", "gpu must be true or false"),
        ("model = 3", "model must be text"),
        ("time = true", "--time must be a time"),
        ("steps = 1\nepochs = 1", "exclude each other"),
        ("weight_decay = 1\nweight-decay = 2", "gives weight-decay twice"),
        ("set = 'heads=2'", "set must be a table"),
        ("steps: 3", "line 1.*is TOML"),
        ("gpu = True", "in lower case"),
        ("[train]\nsteps = 3", "the only table is"),
        ("learning_rate = 1", "did you mean lr"),
        (r'data = "C:\Users\me"', "single quotes"),
        (r'data = "C:\temp\notes.txt"', "single quotes"),
        ("steps = 1".encode("utf-16"), "not UTF-8"),
        ("#" * 2**20 + "\n", "over the limit"),
    ],
    ids=lambda text: text[:20] if isinstance(text, str) else None,
)
def test_a_slip_names_the_file_and_the_cause(text, message):
    with pytest.raises(UzaleatError, match=f"run.toml.*{message}"):
        options_of(text)


def test_a_flag_below_the_settings_is_named(notes):
    FILE.write_text("[set]\nheads = 2\nlr = 0.1\n")
    with pytest.raises(UzaleatError, match=r"no setting 'lr'.*--lr"):
        uzaleat.train(notes, config=FILE, steps=1, **TINY)
