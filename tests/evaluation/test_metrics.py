"""How an answer is graded, with no model."""

import pytest

from uzaleat.evaluation import Answer, Grader, Question
from uzaleat.tokenizer.bpe import train_tokenizer
from uzaleat.tokenizer.tokenizer import Prompt


@pytest.fixture(scope="module")
def grader():
    return Grader(train_tokenizer(["qq qq qq"], 260))


def answer(wanted, written, stopped=True):
    return Answer("", wanted, written, [], stopped, 0, False, Question("", Prompt([], 0)))


@pytest.mark.parametrize(
    ("wanted", "written", "precision", "recall"),
    [
        ("Denver Broncos", "It was Denver, of course.", 1 / 5, 1 / 2),
        ("to be or not to be", "To be!", 1, 2 / 6),
        ("no", "no no no", 1 / 3, 1),
        ("in 1066", "1066.", 1, 1 / 2),
        ("北京大学", "北京", 1, 1 / 2),
    ],
)
def test_f1_is_the_harmonic_mean_over_tokens(grader, wanted, written, precision, recall):
    grade = grader.grade(answer(wanted, written))
    assert grade.f1 == pytest.approx(2 / (1 / precision + 1 / recall)) and not grade.is_match


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("Paris", " **paris**.\n"),
        ("Straße", "STRASSE"),
        ("é", "e\u0301"),
        ("東京です。", "東京 です"),
        ("ＡＢＣ １２", "abc 12"),
        ("1,234,000", "1234000.00"),
        ("-5", "\u22125."),
        ("7", "<think>\nOr 8?\n</think>\n\n7"),
        ("```python\nif a:\n    b(1, 2)\n```", "if a:\n  b(1,2)"),
        ('{"a": 1, "b": [null]}', '```json\n{"b":[null],\n "a":1.0}\n```'),
    ],
)
def test_these_match(grader, wanted, written):
    assert grader.grade(answer(wanted, written))[1:] == (True, 1, True)


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("-5", "5"),
        ("3.5", "35"),
        (".5", "5"),
        ("3.10", "3.1"),
        ("2²", "22"),
        ("5%", "5"),
        ("A", "The"),
        ("A", ""),
        ("?", "!"),
        ("काम", "कम"),
        ("ไม้", "ไม่"),
        ("C++", "C"),
        ("x != y", "x = y"),
        ("def f():\n    return X", "def f():\n    return x"),
        ("def f():\n    a\n    b", "def f():\n    a\nb"),
        ('{"a": true}', '{"a": 1}'),
        ('{"a": "B"}', '{"a": "b"}'),
        ("[1, 2]", "[2, 1]"),
    ],
)
def test_these_do_not(grader, wanted, written):
    assert not grader.grade(answer(wanted, written)).is_match


def test_each_share_is_of_its_own_kind(grader):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    calls = [
        '<tool_call>{"arguments":{"b":2,"a":1},"name":"f"}</tool_call>',
        call.replace('"f"', '"g"'),
        call + call,
        call.replace("</tool_call>", ""),
        "I cannot.",
    ]
    objects = ['{"a":1}', '{"a": 2}', '{"a": NaN}', 'Here: {"a": 1}']
    answers = [*(answer(call, text) for text in calls), *(answer('{"a": 1}', text) for text in objects)]
    scores = grader.scores([*answers, answer("12", "12", stopped=False)])
    assert (scores.answers, scores.exact_match, scores.cut_off) == (10, 0.3, 0.1)
    assert (scores.tool_calls, scores.tool_call_parse, scores.tool_call_match) == (5, 0.6, 0.2)
    assert (scores.json_answers, scores.json_parse, scores.json_match) == (4, 0.5, 0.25)
