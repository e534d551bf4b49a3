import re
from pathlib import Path

import pytest

from uzaleat.graph import FUNCTIONS, TOKENS
from uzaleat.gutr import GutrError, limits, parse
from uzaleat.gutr.defaults import RULES

PAGE = (Path(__file__).parents[2] / "docs/gutr.md").read_text(encoding="utf-8")
TRANSFORMER, *EXAMPLES, MIXTURE, OWN_RULE, MISTAKE = re.findall(r"```gutr\n(.*?)```", PAGE, re.DOTALL)


def test_the_opening_transformer(run, tokens):
    module = run(TRANSFORMER)
    assert module.forward(tokens).logits.shape == (TOKENS, 16)
    assert (module.settings, module.defaults) == ({"heads": 2}, {"lr": 0.002})
    with pytest.raises(GutrError, match="multiple of 6"):
        run(TRANSFORMER, {"heads": "3"}).forward(tokens)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[:20])
def test_an_example_prints_what_it_says(example, run):
    lines = []
    run(example, output=lines.append)
    assert lines == re.findall(r"// prints: (.*)", example)


def test_the_mixture_of_imports(train, here, weight_bits):
    (here / "mixture.gutr").write_text(MIXTURE)
    train(plugin="mixture.gutr", settings={"wide.dropout": 0.1})
    assert {name.split(".")[1] for name in weight_bits()} == {"share", "wide", "small"}
    assert "weights.small.head" in weight_bits()


def test_the_learning_rule(train, here, heard):
    (here / "signs.gutr").write_text(OWN_RULE)
    train(plugin="signs.gutr", steps=20, monitor=heard)
    assert heard.steps[-1].loss < heard.steps[0].loss - 0.5


def test_every_default_is_listed():
    assert [name for name in RULES if not re.search(rf"^\|[^|]*`{name}`", PAGE, re.MULTILINE)] == []


def test_the_error_is_as_shown():
    with pytest.raises(GutrError) as caught:
        parse(MISTAKE, "model.gutr").run({}, {}, print)
    assert f"```error\n{caught.value}\n```" in PAGE


def test_every_builtin_is_listed(run):
    own = {name for scope in run("").globals.parent.outwards() for name in scope.names} - FUNCTIONS.keys()
    assert [name for name in own if f"`{name}(" not in PAGE] == []


def test_the_limits_are_as_stated():
    names = ["SOURCE_CHARACTERS", "IMPORTS", "NESTING", "PARAMETERS", "CALL_DEPTH", "STEPS", "LENGTH"]
    names += ["READ_ELEMENTS", "HOST_ELEMENTS"]
    assert re.findall(r"\| ([\d,]+) \|", PAGE) == [f"{getattr(limits, name):,}" for name in names]
