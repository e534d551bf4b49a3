"""The commands of packs: how they run, how they fail, and what `uzaleat check` finds in them."""

import json
import re

import pytest

from uzaleat.authoring.command_trials import BUILT_IN
from uzaleat.cli import program

SOURCE = '''\
import sys

import click

import uzaleat

@click.command()
@click.option("--json", "as_json", is_flag=True)
@click.option("--train", is_flag=True)
def echo(as_json, train):
    """Prints its flags."""
    print(as_json, train)

@click.group()
def end():
    """Ends in some way."""

@end.command()
@click.argument("way")
@click.pass_context
def by(context, way):
    """The way."""
    if way == "dividing":
        1 / 0
    if way == "refusing":
        raise uzaleat.UzaleatError("no \\x1b[2J")
    if way == "aborting":
        context.abort()
    sys.exit(7)

@click.command()
def mute():
    pass

@click.command(help="It lacks a parameter.")
@click.option("--top")
def unmatched():
    pass

@click.command(help="It lacks a flag.")
def wanting(top):
    pass

@click.command(help="It has a flag twice.")
@click.option("-t", "top")
@click.option("-t", "tip")
def twice(top, tip):
    pass

nested = click.Group(help="It has a faulty command.", commands=[unmatched])
'''
COMMANDS = {name: f"mine:{name}" for name in ("echo", "end", "mute", "unmatched", "wanting", "twice", "nested")}
COMMANDS |= {"sdk": "broken:command", "broken": "broken:command", "plain": "mine:sys", "shared": "mine:echo"}
LOG_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


@pytest.fixture(autouse=True)
def installed(plant):
    plant("mine", {"commands": COMMANDS}, {"mine.py": SOURCE, "broken.py": "print('imported')\n1 / 0"})
    plant("rival", {"commands": {"shared": "mine:echo"}})
    plant("early", {"commands": {"early": "mine:echo"}}, host="uzaleat>=99")


@pytest.mark.parametrize("name", ["echo", "rival:shared"])
def test_its_flags_are_its_own(script, name):
    assert script(name, "--json", "--train").stdout == "True True\n"


def test_help_lists_them_and_imports_none(script):
    said = script("--help").stdout
    assert re.search(r"Commands from packs:\n +broken +mine 1.0\n", said)
    assert "mine:sdk" in said
    assert "imported" not in said
    assert re.match(r"Usage: uzaleat echo .*Prints its flags", script("echo", "-h").stdout, re.S)


def test_a_built_in_command_is_not_taken_over_and_waits_for_no_pack(script):
    done = script("sdk", env=LOG_IMPORTS)
    assert done.stdout.startswith("Headers")
    assert "uzaleat.cli" in done.stderr
    assert "uzaleat.packs" not in done.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("end by dividing", 1, r"error: the command end of the pack mine, as it ran, .*Zero.*\n.*mine.py:24: 1 / 0\n"),
        ("end by refusing", 1, r"error: no \\x1b\[2J\n"),
        ("end by aborting", 1, r"error: aborted\n"),
        ("end by exiting", 7, ""),
        ("end by", 2, r"(?s)Usage: uzaleat end by .*Missing argument 'WAY'.\n"),
        ("broken", 1, r"error: the command broken of the pack mine, as it was imported, .*\n.*broken.py:2: 1 / 0\n"),
        ("plain", 1, r"error: the command plain .* is no Command\n"),
        ("shared", 1, r"error: the packs mine and rival each have a command called 'shared'.*\n"),
        ("early", 1, r"error: .* needs uzaLEAT >=99.*\n"),
    ],
)
def test_a_failure_is_told_as_any_other(script, line, status, message):
    assert re.fullmatch(message, script(*line.split(), status=status).stderr)


@pytest.mark.parametrize("line", ["--debug end by dividing", "end by dividing --debug", "broken --debug"])
def test_debug_shows_the_traceback(script, line):
    assert re.search(r"(?s)Traceback.*1 / 0", script(*line.split(), status=1).stderr)


def test_check_tries_all_of_a_pack_and_finds_each_fault(script):
    findings = json.loads(script("check", "Mine", "--json", status=1).stdout)["findings"]
    assert {one["subject"].split()[2] for one in findings} == set(COMMANDS)
    failed = {(one["subject"].split()[2], one["name"]): one["detail"] for one in findings if not one["ok"]}
    expected = {
        ("broken", "command loading"): "broken.py:2",
        ("plain", "command loading"): "is no Command",
        ("sdk", "command loading"): "built in",
        ("shared", "command loading"): "mine and rival",
        ("mute", "command help"): "give its function a docstring",
        ("unmatched", "command flags"): "unexpected keyword argument 'top'",
        ("wanting", "command flags"): "missing a required argument: 'top'",
        ("twice", "command flags"): "declares -t twice",
        ("nested", "command flags"): "in `uzaleat nested unmatched`",
    }
    assert failed.keys() == expected.keys()
    assert [key for key, words in expected.items() if words not in failed[key]] == []


def test_check_says_when_nothing_has_the_name(script):
    assert "nothing called 'ecko' is installed; did you mean echo?" in script("check", "ecko", status=1).stdout


def test_the_trials_know_every_built_in_command():
    assert set(program.commands) == BUILT_IN
