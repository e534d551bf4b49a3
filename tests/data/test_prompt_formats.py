"""--prompt-format and --answer-format, and the flags that are advised when no shape fits."""

import shlex
from pathlib import Path

import pytest

from uzaleat.config_file import train_options
from uzaleat.data import Source
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import exchange

CASES = Path(__file__).parent / "cases"
ROW = {"Title": "t", "main body": "b {x}", "info": {"tags": ["u", "v"], "n": 0}, "answer": "a", "question": "q"}
ASKED = [f"When does ferry {n} leave the quay?" for n in range(4)]
SAID = [f"It leaves at {n}, if the wind holds." for n in range(4)]
IDS = [f"9f3a-{n}" * 9 for n in range(4)]


@pytest.mark.parametrize(
    ("flags", "prompt", "answer"),
    [
        ({"prompt_format": "{title}: {main body}"}, "t: b {x}", "a"),
        ({"prompt_format": r"{{{ title }}}\n{info.tags.1}\\n", "output_key": "info.n"}, "{t}\nv\\n", "0"),
        ({"answer_format": '{{"n": {info.n}}}'}, "q", '{"n": 0}'),
        ({"input_key": "title", "answer_format": "{answer} ({question})"}, "t", "a (q)"),
        ({"prompt_format": "{answer}?", "answer_format": "{title}!"}, "a?", "t!"),
    ],
)
def test_a_format_builds_its_half(write, read, flags, prompt, answer):
    assert read(write("a.jsonl", [ROW]), **flags)[0] == [exchange(prompt, answer)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"prompt_format": "{titel}"},
            "--prompt-format names the column 'titel', which no row has. Text columns: Title",
        ),
        ({"answer_format": "{title.__class__}"}, "--answer-format names the column 'title.__class__'"),
        ({"prompt_format": "{title!r}"}, "names the column 'title!r'"),
        ({"prompt_format": "{info}"}, "info holds a dict"),
        ({"prompt_format": "$title"}, "names no column"),
        *(({"prompt_format": text}, "around no name") for text in ("{title", "{title}}", "{}")),
        ({"prompt_format": "{title}", "input_key": "title"}, "--input-key or --prompt-format, not both"),
        ({"answer_format": "{title}", "output_key": "title"}, "--output-key or --answer-format, not both"),
        ({"answer_format": "{title}", "text_key": "title"}, "--text-key or --answer-format, not both"),
    ],
)
def test_a_bad_format_is_refused(write, read, flags, message):
    with pytest.raises(UzaleatError, match=message):
        read(write("a.jsonl", [ROW]), **flags)


def test_a_row_with_a_blank_column_is_skipped(write, read):
    records, report = read(write("a.csv", "title,body,answer\nt,b,a\nt,,a\n"), prompt_format="{title}: {body}")
    assert (records, report.files[0].reasons) == ([exchange("t: b", "a")], [(3, "body is empty")])


def test_as_a_hint_it_is_used_where_it_fits(write, read):
    paths = write("a.jsonl", [ROW]), write("b.jsonl", [{"prompt": "p", "answer": "a"}])
    records, _ = read(*paths, prompt_format="{title}!", speaker="Speaker A", keys_are_hints=True)
    assert records == [exchange("t!", "a"), exchange("p", "a")]


def test_it_overrules_a_key_from_the_environment_or_a_config(write, monkeypatch):
    monkeypatch.setenv("UZALEAT_INPUT_KEY", "ask")
    monkeypatch.setenv("UZALEAT_OUTPUT_KEY", "say")
    source = Source.from_environment((), prompt_format="{title}")
    options = train_options(
        {"config": write("a.toml", 'input-key = "ask"\noutput-key = "say"'), "prompt_format": "{t}"}
    )
    assert (source.input_key, source.output_key) == (options.input_key, options.output_key) == (None, "say")


def failure(read, path):
    with pytest.raises(UzaleatError) as caught:
        read(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"key": IDS, "site": ["The same long sentence in every row." * 9] * 4, "body": SAID}, SAID),
        ({"Frage": ASKED, "Antwort": SAID}, list(map(exchange, ASKED, SAID))),
        ({"question": ASKED, "question_id": IDS, "lang": ["en"] * 4, "gloss": SAID}, list(map(exchange, ASKED, SAID))),
        (
            {"passage": SAID, "question": ASKED, "span": list("wxyz")},
            [exchange(f"{q}\n\n{p}", a) for p, q, a in zip(SAID, ASKED, "wxyz", strict=True)],
        ),
        ({"question": ASKED, "x": SAID, "y": SAID[::-1], "pick": list("ABBA")}, None),
        ({"question": ASKED, "x": SAID, "y": SAID[::-1]}, None),
        ({"question": ASKED, "split": ["train"] * 4}, None),
        ({"question": ASKED, "candidates": [SAID] * 4}, None),
        (
            {"Question": ASKED, "Incorrect Answer": SAID, "Correct Answer": list("wxyz")},
            list(map(exchange, ASKED, "wxyz")),
        ),
        ({"Question": ASKED, "Correct Answer": list("wxyz"), "Explanation": SAID}, None),
        ({"task": ASKED, "command": ["ls -l", "cd up", "rm it", "mv it"], "remark": SAID}, None),
        ({"title": ASKED, "details": SAID, "best_answer": [text.upper() for text in SAID]}, None),
        ({"question": ASKED, "context": [{"parts": [text]} for text in SAID], "long_answer": list("wxyz")}, None),
        ({"name": ["Al B", "Cy D", "Ed F", "Gi H"], "email": [f"{x}@example.org" for x in "wxyz"]}, None),
        ({"prompt": ASKED, "completion": [""] * 4, "label": ["true", "false"] * 2}, None),
        ({"id": IDS, "answer": SAID}, None),
        ({"Anfang": SAID, "Ende": SAID[::-1]}, None),
    ],
)
def test_advice_learns_something_sensible_or_names_no_column(write, read, columns, expected):
    path = write("a.jsonl", [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
    words = shlex.split(failure(read, path).partition("ry: ")[2])
    flags = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert (read(path, **flags)[0] if flags else None) == expected


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ((CASES / "no_header.csv").read_text("utf-8"), "choice (question, A, B, C, D, answer)"),
        ("What is the capital of Peru?,Lima\nAnd of Chad?,N'Djamena\n", "prompt and answer (prompt, answer)"),
        ("1,Say hello to me.,Hello.\n2,Say goodbye.,Goodbye.\n", "prompt and answer (prompt, answer)"),
        ("ham,See you at the quay.\nspam,You have won a boat!\n", "text with a label (text, label)"),
        ("The ferry left at dawn.\nThe gulls followed it.\n", "text"),
    ],
)
def test_a_table_with_no_header_is_read_under_the_one_that_is_advised(write, read, text, shape):
    message = failure(read, write("a.csv", text))
    assert "has no header" in message and "title" not in message
    records, report = read(write("b.csv", message.rpartition("such as: ")[2] + "\n" + text))
    assert (len(records), report.files[0].shape) == (2, shape)
