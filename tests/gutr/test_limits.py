import contextlib
import random
import re
import sys

import pytest

from tests.gutr.suite import PROGRAMS, execute
from uzaleat.gutr import GutrError, limits

SHARED = "a = [1]; b = [1]; for i = 0, 60 { a = [a, a]; b = [b, b]; }"  # small in memory, with 2^60 leaves


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 5_000)


@pytest.mark.parametrize(
    "source",
    [
        "while true { }",
        "for i = 0, 9e18 { }",
        "for i = 1e18, 2e18, 1e-9 { }",
        "while true { print(); }",
        "x = zeros([2]); while true { x = x + x; }",
        "arange(1000000);",
        "split(zeros([1000]), 1000);",
        "fn f(n) { if n > 0 { f(n - 1); f(n - 1); } } f(100);",
        SHARED + "a == b;",
        SHARED + "print(a);",
        SHARED + "tensor(a);",
    ],
)
def test_endless_work_ends(source, run):
    with pytest.raises(GutrError, match="limit of 5,000 steps"):
        run(source)


def test_each_trace_has_steps_of_its_own(run, tokens):
    module = run('fn forward(tokens) { for i = 0, 3000 { } return embedding(param("e", [V, V]), tokens); }')
    assert module.forward(tokens).logits.shape == module.forward(tokens).logits.shape


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = " + "[" * 2000 + "]" * 2000 + ";", "nested more than 100"),
        ("x = " + "1 + " * 2000 + "1;", "nested more than 100"),
        ("if true {" * 500 + "}" * 500, "nested more than 100"),
        ("fn f() { return " + "-" * 90 + "f(); } f();", "nested too deeply"),
        (f"fn f({', '.join(f'p{n}' for n in range(101))}) {{ }}", "at most 100 parameters"),
        ("x = " + "9" * 5000 + ";", "too large for an int"),
        ('json_parse("' + "9" * 5000 + '");', "too large"),
        ('json_parse("' + "[" * 20_000 + '");', "nested too deeply|not JSON"),
        ("pow(10, 1000000000000);", "finite|too large"),
        (" " * (limits.SOURCE_CHARACTERS + 1), "at most 250,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_absurd_sizes(source, cause, run, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 100_000)
    python_limit = sys.getrecursionlimit()
    with pytest.raises(GutrError, match=cause):
        run(source)
    assert sys.getrecursionlimit() == python_limit


@contextlib.contextmanager
def placed_errors():
    try:
        yield
    except GutrError as error:
        assert re.match(r"(test.gutr|uzaleat:rnn|parts/\w+.gutr):\d+:\d+: .*\n +\d+ \|", str(error), re.DOTALL)


@pytest.mark.parametrize(("seed", "count"), [(0, 1000), pytest.param(1, 3000, marks=pytest.mark.full)])
def test_mangled_programs_fail_only_with_a_placed_error(seed, count, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 20_000)  # enough for a learning rule
    texts = [re.sub(r"// e.*", "", path.read_text(encoding="utf-8")) for path in PROGRAMS]
    programs = [re.findall(r'"(?:[^"\\]|\\.)*"|\w+|\s+|[=!<>+*/-]=|.', text) for text in texts]
    pieces = [piece for program in programs for piece in program if not piece.isspace()]
    words = [piece for piece in pieces if piece[-1].isalnum() or piece[-1] == '"']
    chance = random.Random(seed)
    for _ in range(count):
        chosen = chance.randrange(len(programs))
        program = list(programs[chosen])
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(program))
            # A word for a word keeps most programs parsing, so that the interpreter gets its share.
            like = words if program[at] in words and chance.random() < 0.9 else pieces
            program[at] = chance.choice(like) if chance.random() < 0.9 else ""
        with placed_errors():
            execute("".join(program), PROGRAMS[chosen], lambda line: None)


def test_any_arguments_to_any_builtin_fail_only_with_a_placed_error(run):
    arguments = ["0", "-1", "2", "0.5", "1e300", "nil", "true", '"a"', "[]", "[2]", "[2, 2]", "[[1], 2]", "sect { }"]
    arguments += ["print", "zeros([2])", "zeros([2, 2])", "tensor(1)", "9223372036854775807"]
    arguments += ["w", "[w]", "sect { w = w; }", "token_ids([1, 9])", "log(w)"]
    chance = random.Random(0)
    for name in [name for scope in run("").globals.parent.outwards() for name in scope.names]:
        for count in [1, 2, 3] * 3:
            call = f"string({name}({', '.join(chance.choices(arguments, k=count))}));"
            with placed_errors():
                source = call if chance.random() < 0.3 else f"fn init(config) {{ {call} }}"
                run('w = param("w", [2, 2]);' + source, output=lambda line: None).functions.init({})
