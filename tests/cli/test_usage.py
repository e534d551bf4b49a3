import subprocess

import pytest

COMMANDS = ["train", "chat", "generate", "eval", "data", "info", "bench"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--help"], COMMANDS), (["--train", "-h"], ["Length", "--time"]), (["--version"], ["uzaLEAT"])],
)
def test_help_waits_for_no_large_library(script, flags, words):
    done = script(*flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert all(word in done.stdout for word in words)
    assert imported & {"click", "numpy", "rich", "lark", "tokenizers", "pyarrow", "prompt_toolkit"} == {"click"}


def test_the_script_has_both_spellings(script, script_path):
    other = subprocess.check_output([script_path.with_name("uzaLEAT"), "--version"], text=True)
    assert other == script("--version").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage"),
        ("trian", "No such command"),
        ("train", "--data"),
        ("--train --chat", "exclude each other"),
        ("train --data x --steps 0", "--steps must be"),
        ("train --data x --set heads", "NAME=VALUE"),
        ("data x --dump --json", "exclude each other"),
    ],
)
def test_wrong_usage_exits_with_2(script, line, message):
    done = script(*line.split(), status=2)
    assert message in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("line", ["--debug info", "info --debug"])
def test_debug_shows_the_traceback(script, line):
    assert "Traceback" in script(*line.split(), status=1).stderr
