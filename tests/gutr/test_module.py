import pytest

from uzaleat.graph import FUNCTIONS, TOKENS
from uzaleat.gutr import GutrError, parse

LOGITS = 'embedding(param("table", [V, V]), tokens)'


def test_runs_share_nothing():
    program, lines = parse("seen = append([], H); H += 1; print(seen, H);", "test.gutr"), []
    sizes = {"H": 1}
    program.run(sizes, {}, lines.append)
    program.run({"H": 5}, {}, lines.append)
    assert lines == ["[1] 2", "[5] 6"]
    assert sizes == {"H": 1}


def test_forward_may_return_a_record(run, tokens):
    body = f'x = {LOGITS}; return sect {{ logits = x; hidden = x[:, :4]; extra_loss = sum(param("w", [2])); }};'
    result = run(f"fn forward(tokens) {{ {body} }}").forward(tokens)
    assert (result.logits.shape, result.hidden.shape) == ((TOKENS, 16), (TOKENS, 4))
    assert result.extra_loss is not None


def test_nil_and_a_loss_of_zero_are_absent(run, tokens):
    module = run(f"fn forward(tokens) {{ return sect {{ logits = {LOGITS}; hidden = nil; extra_loss = 0; }}; }}")
    result = module.forward(tokens)
    assert result.hidden is None
    assert result.extra_loss is None


def test_settings_grow_as_they_are_declared(run, tokens):
    source = f'setting("a", 1); fn forward(tokens) {{ setting("b", 0.5); return {LOGITS}; }}'
    module = run(source, {"b": "2", "unknown": "1"})
    assert module.settings == {"a": 1}
    module.forward(tokens)
    assert module.settings == {"a": 1, "b": 2.0}


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ("1", "-3", -3),
        ("1", "1e3", 1000),
        ("1", 4.0, 4),
        ("1", "9007199254740993", 2**53 + 1),
        ("0.5", 2, 2.0),
        ("false", "TRUE", True),
        ("true", False, False),
        ("true", 0, False),
        ('"a"', 12, "12"),
    ],
)
def test_an_override_takes_the_type_of_the_default(default, given, expected, run):
    value = run(f'setting("x", {default});', {"x": given}).settings["x"]
    assert (type(value), value) == (type(expected), expected)


@pytest.mark.parametrize(
    ("default", "given"),
    [("1", "many"), ("1", ""), ("1", True), ("1", 0.5), ("1", "1e30"), ("0.5", "nan"), ("0.5", "inf"), ("true", "2")],
)
def test_an_override_that_does_not_fit(default, given, run):
    with pytest.raises(GutrError, match=r"test.gutr:1:1: the setting `x` must be .*, but was set to"):
        run(f'setting("x", {default});', {"x": given})


def test_defaults(run):
    assert run("").defaults == {}
    defaults = run("sect defaults { lr = 0.128 / H; hidden = 64; clip = 1; }").defaults
    assert defaults == {"lr": 0.016, "hidden": 64, "clip": 1}


def test_a_python_function_can_call_a_closure(run, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "twice", lambda step, state: step(step(state)))
    lines = []
    run("n = 3; print(twice(fn(s) { return [s[0] * n]; }, state = [1]));", output=lines.append)
    assert lines == ["[9]"]
    with pytest.raises(GutrError, match=r"(?s)1:29: division by zero.*in step, called at test.gutr:2:1"):
        run("fn step(state) { return 1.0 / state; }\ntwice(step, 0);")


def test_no_python_object_or_exception_gets_in(run, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "leak", lambda: [object()])
    monkeypatch.setitem(FUNCTIONS, "careless", lambda x: x.shape)
    with pytest.raises(GutrError, match="GUTR has no value for"):
        run("leak();")
    with pytest.raises(GutrError, match="`careless` cannot be used on the int 1"):
        run("careless(1);")
