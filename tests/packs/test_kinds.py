"""A scaffold of each kind in the template but `model`, installed by pip with no file edited."""

import re
import shutil

import pytest

from tests.packs.conftest import OTHER_KINDS, ROOT
from uzaleat.packs import KINDS


@pytest.fixture(scope="module")
def packs(environment):
    for kind in OTHER_KINDS:
        environment.run(f"uzaleat new My-{kind} --kind {kind} > {kind}.txt", environment.folder)
    environment.run("uzaleat new A-family --kind family", environment.folder)  # which must not claim the other's model
    folders = [environment.folder / name for name in ["A-family", *(f"My-{kind}" for kind in OTHER_KINDS)]]
    environment.install([*folders, ROOT / "examples/commands/tokens"], optimised=True)
    return environment


@pytest.mark.full
def test_each_is_listed_under_its_name(packs):
    listing = packs.json("plugins")
    for kind in OTHER_KINDS:
        name = {"op": "My_op"}.get(kind, f"My-{kind}")
        assert {"name": name, "pack": f"My-{kind}", "version": "0.1.0"} in listing[KINDS[kind].plural]


@pytest.mark.full
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_it_passes_its_own_tests(packs, kind):
    """They are `uzaleat check`, and one of its work."""
    assert "2 passed" in packs.run("pytest", packs.folder / f"My-{kind}")


@pytest.mark.full
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_commands_that_new_prints_work(packs, kind, here, notes):
    shutil.copytree(packs.folder / f"My-{kind}", f"My-{kind}")
    shutil.copy(notes, "notes.txt")
    commands = re.findall(r"^    (.+)", (packs.folder / f"{kind}.txt").read_text(), re.M)
    assert len(commands) > 2
    packs.run("\n".join(line + " --steps 5" * line.startswith("uzaleat train") for line in commands))


@pytest.mark.full
def test_the_tokens_example_shows_control_characters_as_text(packs, trained):
    lines = packs.run(f"uzaleat tokens $'the\\e[2J\\n' --model {trained}").splitlines()
    pieces = [re.fullmatch(r" *\d+  '(.*)'", line)[1] for line in lines]
    assert "".join(pieces) == r"the\x1b[2J\n"
    assert packs.json("check uzaleat-tokens")["ok"]
