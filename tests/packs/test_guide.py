"""The guides and the ABI's reference, followed from top to bottom."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.full
@pytest.mark.parametrize("page", ["plugins.md", "abi.md", "op-packs.md", "command-packs.md"])
def test_every_example_runs(environment, here, notes, page):
    """A block of shell is run. Any other is a file, which its first line names, and which a later block must use."""
    Path("notes.txt").write_bytes(notes.read_bytes())
    unused = set()
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    for language, text in blocks:
        if language == "sh":
            environment.run(text, typed="Hello\n")
            used = text + (Path("pyproject.toml").read_text() if "pip install .\n" in text else "")
            unused = {name for name in unused if name not in used and name != "meson.build"}
        else:
            name = re.match(r"(?:#|//) (\S+)\n", text)[1]
            Path(name).write_text(text)
            unused.add(name)
    assert blocks
    assert not unused


def test_the_reference_has_every_function():
    header, page = ((ROOT / path).read_text("utf-8") for path in ("sdk/include/uzaleat.h", "docs/abi.md"))
    names = re.findall(r"\b(model_\w+)\(", header) + re.findall(r"\(\*(\w+)\)\(", header)
    assert len(names) > 20
    assert [name for name in names if f"`{name}(" not in page] == []
