"""The editors' grammar says what grammar.lark does."""

import itertools
import json
import os
import re
import shutil
import string
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from lark import UnexpectedInput

from uzaleat.gutr.parse_table import gutr_parser
from uzaleat.plugins.sizes import GUTR_NAMES, Sizes

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "sdk/textmate"
GRAMMAR = json.loads((FOLDER / "gutr.tmLanguage.json").read_text("utf-8"))
TERMINALS = {terminal.name: terminal.pattern for terminal in gutr_parser().terminals}
AWKWARD = """\
/* fn "a" // b
   */ fn größe(x2, sect s) -> nil { iffy = x2.H*.5e-3/2.; return !format(1e5)>=-1; } // /* "
import "a\\"//\\\\" as assert; export let y = s["𝔸"][:1]%2; y%=1;
"""


def matches(group):
    return [rule["match"] for rule in GRAMMAR["repository"][group]["patterns"]]


def words(group):
    return sorted(
        word for match in matches(group) for one in re.findall(r"\(([\w|]+)\)", match) for word in one.split("|")
    )


def test_its_keywords_are_the_parsers():
    assert words("keywords") == sorted(pattern.value for pattern in TERMINALS.values() if pattern.value.isalpha())


def test_its_operators_and_punctuation_are_the_parsers():
    signs = ["".join(one) for length in (1, 2, 3) for one in itertools.product(string.punctuation, repeat=length)]
    others = ("NAME", "STRING", *gutr_parser().lexer_conf.ignore)
    parsers = re.compile("|".join(pattern.to_regexp() for name, pattern in TERMINALS.items() if name not in others))
    editors = re.compile("|".join(matches("operators") + matches("punctuation")))
    assert {one for one in signs if (first := editors.match(one)) and first[0] == one} == set(
        filter(parsers.fullmatch, signs)
    )


def test_its_numbers_and_names_are_the_parsers_and_its_sizes_the_hosts():
    assert GRAMMAR["repository"]["numbers"]["match"] == TERMINALS["NUMBER"].value
    assert matches("names")[-1] == TERMINALS["NAME"].value
    assert words("names") == sorted(GUTR_NAMES.get(name, name) for name in vars(Sizes()))


def test_the_sdk_shows_a_folder_that_is_an_extension(script):
    folder = Path(re.search(r"TextMate +(.*)", script("sdk").stdout)[1])
    (language,), (grammar,) = json.loads((folder / "package.json").read_text())["contributes"].values()
    assert json.loads((folder / grammar["path"]).read_text())["scopeName"] == grammar["scopeName"]
    assert json.loads((folder / language["configuration"]).read_text())["comments"]["lineComment"] == "//"


def scopes_for(token):
    """The scopes of which it must have one."""
    if token.type in gutr_parser().lexer_conf.ignore:
        return ("comment",)
    kinds = {"NAME": ("variable", "entity"), "NUMBER": ("constant.numeric",), "STRING": ("string",)}
    keyword = "keyword.control", "storage", "constant.language"
    return kinds.get(token.type, keyword if token.isalpha() else ("keyword.operator", "punctuation"))


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("npm"), reason="VS Code's engine needs Node")
def test_the_engine_of_vs_code_cuts_every_program_as_the_parser_does(tmp_path):
    install = ["npm", "install", "--prefix", tmp_path, "--no-audit", "vscode-textmate@9", "vscode-oniguruma@2"]
    subprocess.run(install, check=True, capture_output=True)
    programs = {}
    files = [file for folder in ("uzaleat", "examples", "tests") for file in (ROOT / folder).rglob("*.gutr")]
    for text in [AWKWARD, *(file.read_text("utf-8", "replace") for file in files)]:
        with suppress(UnexpectedInput):  # some are mistakes on purpose
            gutr_parser().parse(text)
            programs[text] = [token for token in gutr_parser().lex(text, dont_ignore=True) if token.strip()]
    assert AWKWARD in programs and len(programs) > 100

    command = ["node", Path(__file__).with_name("textmate.js"), FOLDER / "gutr.tmLanguage.json"]
    environment = os.environ | {"NODE_PATH": str(tmp_path / "node_modules")}
    results = json.loads(subprocess.check_output(command, input=json.dumps([*programs]).encode(), env=environment))
    for (text, tokens), spans in zip(programs.items(), results, strict=True):
        at = {place: (text[start:end], scopes) for start, end, scopes in spans for place in range(start, end)}
        for token in tokens:
            for piece, scopes in (at[i] for i in range(token.start_pos, token.end_pos) if text[i] != "\n"):
                assert scopes[0].startswith(scopes_for(token)), (token, scopes)
                assert piece == token or scopes[0].startswith(("string", "comment")), (token, piece)
    named = {AWKWARD[start:end]: scopes for start, end, scopes in results[0]}
    assert (named["größe"], named["format"]) == (["entity.name.function.gutr"], ["entity.name.function.call.gutr"])
    assert (named["H"], named['\\"'][-1]) == (["variable.other.gutr"], "constant.character.escape.gutr")
