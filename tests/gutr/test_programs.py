"""Each program of the suite does what its comments say, and together they cover the language."""

import ast
import re
from pathlib import Path

import pytest
from lark import Lark

import uzaleat.gutr
from tests.gutr.suite import PROGRAMS, outcome
from uzaleat.graph import FUNCTIONS
from uzaleat.gutr import read_source

PACKAGE = Path(uzaleat.gutr.__file__).parent


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_program(path):
    source = read_source(path)
    expected = re.findall(r"// expect: (.*)", source)
    expected += ["test.gutr:" * error[0].isdigit() + error for error in re.findall(r"// error (.*)", source)]
    assert expected

    seen = [text.partition("\n")[0] for text in outcome(path)]
    assert len(seen) == len(expected), seen
    for line, text in zip(seen, expected, strict=True):
        assert re.fullmatch(".*".join(map(re.escape, text.split("..."))), line), f"expected {text}"


@pytest.fixture(scope="module")
def working():
    """The texts of the programs that end with no error."""
    return [source for source in map(read_source, PROGRAMS) if "// error" not in source]


def test_the_suite_uses_every_rule_and_token_of_the_grammar(working):
    grammar = (PACKAGE / "grammar.lark").read_text(encoding="utf-8")
    lark = Lark(grammar, start="block", parser="lalr", lexer="basic", keep_all_tokens=True)
    rules = {str(tree.data) for source in working for tree in lark.parse(source).iter_subtrees()}
    nodes = {rule.alias or rule.origin.name for rule in lark.rules if rule.alias or not rule.options.expand1}
    assert {name for name in nodes if not name.startswith("_")} - rules == set()

    tokens = [token for source in working for token in lark.lex(source)]
    assert {each.name for each in lark.terminals} - {token.type for token in tokens} == set(lark.ignore_tokens)
    assert {"+=", "-=", "*=", "/=", "%=", "==", "!=", "<", ">", "<=", ">="} - {token.value for token in tokens} == set()


def test_the_suite_calls_every_builtin(working, run):
    own = {name for scope in run("").globals.parent.outwards() for name in scope.names} - FUNCTIONS.keys()
    assert own - set(re.findall(r"(\w+)\(", "".join(working))) == set()


def wordings(file):
    """Each stretch of two words or more in its strings, docstrings aside."""
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return {text for text in strings if isinstance(text, str) and re.search(r"[a-z`] [a-z`]", text)}


def test_the_suite_meets_every_diagnostic():
    said = "\n".join(text for path in PROGRAMS for text in outcome(path))
    unmet = {text for file in PACKAGE.glob("*.py") for text in wordings(file) if text not in said}
    assert unmet == set()
