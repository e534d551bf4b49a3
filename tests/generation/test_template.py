"""A chat template may be a stranger's. It renders as Jinja would have it, within limits."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from uzaleat import UzaleatError
from uzaleat.tokenizer import Dialogue, Message
from uzaleat.tokenizer.chat_template import MAX_TEMPLATE_CHARS, ChatTemplate

PLAIN = "{% for m in messages %}[{{ m.role | upper }}]{{ m.content | trim }}{% endfor %}"
ROLES, FRAME = ("user", "assistant"), "[USER]a[ASSISTANT]a"
DOUBLING = "{% set n = namespace(s='x' * 99999) %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
PAST_A_LIMIT = {
    "loops": ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "limit of 2 seconds"),
    "one long operation": pytest.param("{{ 9 ** (9 ** 9) }}", "limit of 2 seconds", marks=pytest.mark.full),
    "repetition": ("{{ 'x' * 10**10 }}", "limit of 256 MiB"),
    "padding": ("{{ '%9999999999s' % 'x' }}", "limit of 256 MiB"),
    "doubling": (DOUBLING, "limit of 256 MiB"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "nesting": ("{{ " + "(" * 9999, "recursion"),
    "much text": ("x" * 70_000, "wrote 70,020 characters, and the limit is 66,744"),
    "long": ("{# " + "x" * MAX_TEMPLATE_CHARS + " #}", "limit is 131,072"),
}


def rendered(template, roles, text="a"):
    template = ChatTemplate(tokenizers.Tokenizer(tokenizers.models.BPE()), template, {}, [])
    return "".join(span.content for span in template.prompt(Dialogue(tuple(Message(role, text) for role in roles))))


@pytest.mark.parametrize(("template", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_template_past_a_limit_is_refused_and_the_next_one_works(template, message):
    with pytest.raises(UzaleatError, match=f"chat template failed: .*{message}"):
        rendered(template + PLAIN, ROLES)
    assert rendered(PLAIN, ROLES) == FRAME


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("{'a': ['кот']} | tojson", '{"a": ["кот"]}'),
        ("{'b': 1, 'a': '<'} | tojson(indent=1)", '{\n "b": 1,\n "a": "<"\n}'),
        ("messages[0].content | length", "1"),
        ("[1] | pprint", "[1]"),
        ("'a b' | wordwrap(1)", "a\nb"),
        (r"'\ud800'", "\ufffd"),
        ("add_generation_prompt", "True"),
    ],
)
def test_the_limits_take_nothing_from_an_honest_template(expression, text):
    assert rendered(PLAIN + "{{ " + expression + " }}", ROLES) == FRAME + text


def test_threads_and_forks_get_their_own_answers():
    def agrees(count):
        return rendered(PLAIN, ("user",) * count) == "[USER]a" * count

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(100)))
    if not (child := os.fork()):
        try:
            os._exit(0 if all(map(agrees, range(50))) else 1)
        finally:
            os._exit(1)
    assert all(map(agrees, range(50, 100)))
    assert os.waitpid(child, 0)[1] == 0
