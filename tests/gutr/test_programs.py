"""Runs each file under programs/, which says in its comments what must happen.

// set: name=value ...          overrides for `setting`
// expect: text                 the next line printed
// error LINE:COLUMN: text      the first line of the error that ends the program

`...` in a text stands for anything. The programs under forward/ are also traced.
"""

import re
from pathlib import Path

import pytest

from uzaleat.gutr import GutrError, read_source

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*/*.gutr"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_program(path, run, tokens):
    source = read_source(path)
    settings = dict(pair.split("=") for line in re.findall(r"// set: (.*)", source) for pair in line.split())
    expected = re.findall(r"// expect: (.*)", source)
    expected += [f"test.gutr:{error}" for error in re.findall(r"// error (.*)", source)]
    assert expected

    seen = []
    try:
        module = run(source, settings, seen.append)
        if path.parent.name == "forward":
            module.forward(tokens)
    except GutrError as error:
        seen.append(str(error).partition("\n")[0])

    assert len(seen) == len(expected), seen
    for line, text in zip(seen, expected, strict=True):
        assert re.fullmatch(".*".join(map(re.escape, text.split("..."))), line), f"expected {text}"
