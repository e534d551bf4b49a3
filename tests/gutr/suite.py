"""The programs under programs/, each of which says in its comments what must happen.

// set: name=value ...              overrides for `setting`
// limit: NAME=value ...            lower limits, so that a small program can meet them
// given: name                      something around the program, one of those that `execute` names
// expect: text                     the next line printed
// error [FILE:]LINE:COLUMN: text   the first line of the error that ends the program

`...` in a text stands for anything. The programs under forward/ are traced. Those of the five functions that a program
defines are called in order, `train_step` twice. Files in imports/parts/ are there to be imported.
"""

import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from uzaleat.graph import FUNCTIONS, TOKENS, ForwardResult
from uzaleat.graph.ops.leaves import Input
from uzaleat.gutr import GutrError, limits, parse, read_source
from uzaleat.plugins.gutr import gather_imports, stored_finder

FOLDER = Path(__file__).with_name("programs")
PROGRAMS = sorted(FOLDER.glob("*/*.gutr"))
SIZES = {"H": 8, "L": 2, "V": 16, "ctx_len": 4}


def _pairs(word, source):
    return dict(pair.split("=") for line in re.findall(rf"// {word}: (.*)", source) for pair in line.split())


def execute(source, path, output):
    """Runs `source` as the program at `path` is run."""
    original = read_source(path)
    given = re.findall(r"// given: (.*)", original)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _pairs("limit", original).items():
            patch.setattr(limits, name, int(value))
        if "faulty ops" in given:
            patch.setitem(FUNCTIONS, "hungry", lambda: bytearray(2**62))
            patch.setitem(FUNCTIONS, "alien", lambda: {1})
        if "files that vanish" in given:  # between the look for one and its opening
            patch.setattr(Path, "is_file", lambda _: True)
        if "no file of its own" in given:
            program = parse(source, "test.gutr")
        elif "models that are not GUTR" in given:
            program = parse(source, "test.gutr", lambda key: lambda *_: ForwardResult)
        else:
            find = stored_finder("test.gutr", *gather_imports(source, "test.gutr", path.parent), open_model=None)
            program = parse(source, "test.gutr", find)
        module = program.run(SIZES, _pairs("set", original), output)
        own, functions, ids = program.own_functions, module.functions, np.int32([1, 2, 3, 4])
        functions.init({"hidden": SIZES["H"]})
        if path.parent.name == "forward":
            program.check_complete()
            module.forward(Input("tokens", (TOKENS,), "int32")())
        for _ in range(2 * ("train_step" in own)):
            output(f"loss {functions.train_step(ids[:-1], ids[1:], 0.5):.4g}")
        if "generate" in own:
            output(f"generated {functions.generate(ids[:2], 3, 0.0, 1.0, seed=0)}")
        if own.keys() & {"save", "load"}:
            with tempfile.TemporaryDirectory() as folder:
                file = f"{folder}/absent/file" if "nowhere to save" in given else f"{folder}/file"
                functions.save(file)
                functions.load(file)


@cache
def outcome(path):
    """The lines that it prints, and last its whole error."""
    seen = []
    try:
        execute(read_source(path), path, seen.append)
    except GutrError as error:
        seen.append(str(error).replace(f"{path.parent}/", ""))
    return seen
