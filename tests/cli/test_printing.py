"""Whatever the text is, and wherever it goes."""

import json
import os
from pathlib import Path

import pytest

import uzaleat
from uzaleat.options import clock
from uzaleat.untrusted import visible

NASTY = "\x1b[2J[bold]Кот[/oops]\x07\u202e"
SHOWN = r"\x1b[2J[bold]Кот[/oops]\x07\u202e"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A model that answers "Say" with the nasty text, beside its data."""
    folder = tmp_path_factory.mktemp("parrot")
    (folder / "data.jsonl").write_text(json.dumps({"prompt": "Say", "answer": NASTY}))
    uzaleat.train(folder / "data.jsonl", model=folder / "model.uleat", steps=60, threads=1)
    return folder


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_only_control_characters_are_escaped():
    assert visible("a\tя\n\r\x00\x9b\\") == "a\tя\n\\r\\x00\\x9b\\"


def test_times_are_shown_as_on_a_clock():
    assert [clock(seconds) for seconds in (0, 59.6, 3725)] == ["0:00", "1:00", "1:02:05"]


def test_a_reply_is_shown_as_text(script, parrot):
    assert script("chat", "--temperature=0", typed="Say\n", cwd=parrot).stdout == SHOWN + "\n"


def test_data_samples_and_file_names_are_shown_as_text(script, parrot):
    assert SHOWN in script("data", parrot / "data.jsonl").stdout
    assert SHOWN in script("info", "--model", NASTY, status=1).stderr
    log = script("train", "--data", parrot / "data.jsonl", "--steps=60").stderr
    assert SHOWN in log
    assert "\x1b" not in log


def test_a_terminal_that_is_not_utf8_gets_what_it_can_show(script, parrot):
    terminal = {"env": {"PYTHONIOENCODING": "ascii"}, "cwd": parrot}
    done = script("chat", "--temperature=0", typed="Say\nкот\n", **terminal)
    assert done.stdout.startswith(SHOWN.replace("Кот", "???"))
    assert json.loads(script("data", "data.jsonl", "--dump", **terminal).stdout)["messages"][1]["content"] == NASTY


def test_a_reader_that_has_had_enough_ends_the_output_quietly(script, notes, closed_pipe):
    assert script("data", notes, "--dump", stdout=closed_pipe, status=141).stderr == ""


def test_a_log_that_nobody_reads_does_not_end_a_run(script, notes, tiny_flags, closed_pipe):
    flags = ["train", "--data", notes, *tiny_flags, "--steps=5", "--json"]
    assert json.loads(script(*flags, stderr=closed_pipe, env={"PYTHONUNBUFFERED": ""}).stdout)["steps"] == 5


def test_a_run_needs_no_streams_at_all(script, notes, tiny_flags):
    closed = {"preexec_fn": lambda: os.closerange(0, 3)}
    script("train", "--data", notes, *tiny_flags, "--steps=5", **closed)
    assert uzaleat.load().info()["step"] == 5
    script("chat", **closed)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_output_to_a_full_disk_is_a_plain_failure(script, notes):
    with Path("/dev/full").open("w") as full:
        assert script("data", notes, stdout=full, status=1).stderr == "error: [Errno 28] No space left on device\n"
