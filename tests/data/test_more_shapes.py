"""Options in columns, nested rows, preference pairs, thumbs, labels and pairs of texts."""

import csv
import io
import json
from pathlib import Path

import pytest

from uzaleat.data import Choice, Source, prepare, record_json
from uzaleat.data.records import LabelledText, Preference, TextPair, Thumb
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import Dialogue, Message, exchange

CASES = Path(__file__).parent / "cases"
METALS = Choice("q", ("Salt", "Tin", "Wax"), 1)
Q, A, B, EARLIER = (
    Message("user", "q"),
    Message("assistant", "a"),
    Message("assistant", "b"),
    exchange("h", "r").messages,
)
PREFERENCE = Preference(Dialogue((Q,)), (A,), (B,))
LONG_PREFERENCE = Preference(Dialogue((*EARLIER, Q)), (A,), (B,))


def turns(*messages):
    return [{"role": message.role, "content": message.content} for message in messages]


def table(rows):
    """As CSV, with JSON in the cells that hold more than text."""
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows({k: json.dumps(x) if isinstance(x, dict | list) else x for k, x in row.items()} for row in rows)
    return text.getvalue()


def options(names, answer):
    return {"question": "q"} | dict(zip(names.split(), METALS.options, strict=True)) | answer


SHAPES = [
    *((options("A B C", {"answer": answer}), [METALS]) for answer in ("B", "b", "(B)", "B.", 1, "Tin", "Option B")),
    (options("option_a option_b option_c", {"correct_answer": "option_b"}), [METALS]),
    (options("opa opb opc", {"cop": 1}), [METALS]),
    (options("ending0 ending1 ending2", {"label": 1}), [METALS]),
    (options("choice1 choice2 choice3", {"answer": 2}), [METALS]),
    (options("A B C", {"D": "", "target": "B"}), [METALS]),
    ({"question": "q", "options": {"A": "Salt", "B": "Tin", "C": "Wax"}, "answer_idx": "B"}, [METALS]),
    ({"question": "q", "choices": {"text": ["Salt", "Tin", "Wax"], "label": list("123")}, "answerKey": "2"}, [METALS]),
    ({"question": "q", "answers": ["Salt", "Tin", "Wax"], "label": 1}, [METALS]),
    ({"ctx": "q", "endings": ["Salt", "Tin", "Wax"], "label": "1"}, [METALS]),
    (
        {
            "question": {"stem": "q", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]},
            "answerKey": "B",
        },
        [Choice("q", ("x", "y"), 1)],
    ),
    ({"question": "q", "A": "B", "B": "A", "answer": "A"}, [Choice("q", ("B", "A"), 0)]),
    *(
        ({"context": "c", "question": "q", "answers": answers}, [exchange("q\n\nc", "a")])
        for answers in ({"text": ["a", "b"], "answer_start": [0, 1]}, [{"text": "a"}, {"text": "b"}], ["a", "b"])
    ),
    (
        {"instruction": "q", "instances": [{"input": "", "output": "a"}, {"input": "i", "output": "b"}]},
        [exchange("q", "a"), exchange("q\n\ni", "b")],
    ),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, [PREFERENCE]),
    ({"prompt": turns(Q), "chosen": turns(A), "rejected": turns(B)}, [PREFERENCE]),
    ({"prompt": "q", "chosen": turns(Q, A), "rejected": turns(Q, B), "messages": turns(Q, A)}, [PREFERENCE]),
    ({"prompt": "h", "chosen": turns(*EARLIER, Q, A), "rejected": turns(*EARLIER, Q, B)}, [LONG_PREFERENCE]),
    ({"chosen": turns(*EARLIER, Q, A), "rejected": turns(*EARLIER, Q, B)}, [LONG_PREFERENCE]),
    ({"messages": turns(*EARLIER, Q), "chosen": turns(A)[0], "rejected": turns(B)[0]}, [LONG_PREFERENCE]),
    ({"instruction": "q", "history": [["h", "r"]], "chosen": "a", "rejected": "b"}, [LONG_PREFERENCE]),
    (
        {
            side: f"\n\nHuman: h\n\nAssistant: r\n\nHuman: q\n\nAssistant: {x}"
            for side, x in (("chosen", "a"), ("rejected", "b"))
        },
        [LONG_PREFERENCE],
    ),
    ({"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " a", "rejected": " b"}, [PREFERENCE]),
    (
        {"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "chosen": "a<|im_end|>", "rejected": "b"},
        [PREFERENCE],
    ),
    (
        {"chosen": "The first letter is a", "rejected": "The first letter is b"},
        [Preference(Dialogue((Message("user", "The first letter is"),)), (A,), (B,))],
    ),
    ({"prompt": "q", "completion": "a", "label": False}, [Thumb(exchange("q", "a"), False)]),
    ({"prompt": turns(Q), "completion": turns(A), "label": False}, [Thumb(exchange("q", "a"), False)]),
    ({"messages": turns(Q, A), "kto_tag": True}, [Thumb(exchange("q", "a"), True)]),
    ({"messages": turns(Q), "chosen": turns(A)[0]}, [exchange("q", "a")]),
    (
        {"prompt": '[{"role": "cook"}]', "output": '{"from": "user"}'},
        [exchange('[{"role": "cook"}]', '{"from": "user"}')],
    ),
    *(
        ({key: "It rained.", "question": "q"} | rest, [record])
        for key in ("passage", "paragraph", "article", "story", "sentence")
        for rest, record in (
            ({"answer": "a"}, exchange("q\n\nIt rained.", "a")),
            ({"label": 1}, exchange("q\n\nIt rained.", "1")),
            ({"answer": "a", "label": True}, Thumb(exchange("q\n\nIt rained.", "a"), True)),
            ({"options": ["x", "y"], "answer": "B"}, Choice("q\n\nIt rained.", ("x", "y"), 1)),
        )
    ),
    ({"question": "q", "article": "KB-104", "answer": "a"}, [exchange("q", "a")]),
    ({"prompt": "It rained. Why?", "passage": "It rained.", "answer": "a"}, [exchange("It rained. Why?", "a")]),
    ({"conversations": ["h", "r", "q", "a"]}, [Dialogue((*EARLIER, Q, A))]),
    (
        {"system": "SYSTEM: s", "chat": "USER: h\n\nASSISTANT: r <|endoftext|>\n\nUSER: q\nASSISTANT: a <|endoftext|>"},
        [Dialogue((Message("system", "s"), *EARLIER, Q, A))],
    ),
    ({"text": "t", "label": "x"}, [LabelledText("t", "x")]),
    ({"text": "t", "context": "c", "label": "x"}, [exchange("t\n\nc", "x")]),
    ({"premise": "p", "hypothesis": "h", "label": 2}, [TextPair("p", "h", label="2")]),
    *(({"sentence1": "p", "sentence2": "h", "score": x}, [TextPair("p", "h", score=3.5)]) for x in (3.5, "3,5")),
    ({"anchor": "p", "positive": "h", "negative": "n"}, [TextPair("p", "h", ("n",))]),
    ({"query": "p", "passage": "h", "label": 0}, [TextPair("p", "h", label="0")]),
    ({"query": "p", "pos": ["h", "i"], "neg": ["m", "n"]}, [TextPair("p", x, ("m", "n")) for x in "hi"]),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_a_shape_is_the_same_in_json_in_a_table_and_dumped(write, read, row, expected):
    assert read(write("a.jsonl", [row]))[0] == expected
    assert read(write("a.csv", table([{key.upper(): value for key, value in row.items()}])))[0] == expected
    assert read(write("b.jsonl", list(map(record_json, expected))))[0] == expected


def test_cases(read, learn):
    story = "A fox slept under the boat shed all that winter."
    assert read(CASES / "lettered_options.csv")[0] == [
        Choice("Which is a metal?", ("Salt", "Tin", "Wax", "Clay"), 1),
        Choice("Which is a gas?", ("Neon", "Sand", "Oil", "Lead"), 0),
    ]
    assert read(CASES / "labelled_choices.jsonl")[0] == [Choice("Which is a metal?", METALS.options, 1)]
    assert learn(CASES / "nested_answers.jsonl") == [
        exchange(f"Where did the fox sleep?\n\n{story}", "under the boat shed")
    ]
    assert [record.rejected[0].content for record in read(CASES / "pairs.jsonl")[0]] == ["A banana.", "Wax."]
    assert learn(CASES / "pairs.jsonl") == [
        exchange("Name a red fruit.", "A cherry."),
        exchange("Name a metal.", "Tin."),
    ]
    assert learn(CASES / "thumbs.jsonl") == [exchange("Name a red fruit.", "A cherry.")]
    assert learn(CASES / "mixed_shapes.jsonl")[2:] == [
        story,
        exchange("Where did the fox sleep?", "Under the boat shed."),
    ]
    assert list(map(type, learn(CASES / "side_column.jsonl"))) == [str] * 4
    with pytest.raises(UzaleatError, match="--output-key answer, or --output-key solution"):
        read(CASES / "problem_solution.jsonl")


@pytest.mark.parametrize("key", ["images", "image", "videos", "audios"])
def test_a_row_with_media_is_skipped_and_counted(write, read, key):
    (row,) = json.loads((CASES / "image_chat.json").read_bytes())
    rows = [{"messages": row["messages"], key: row["images"]}, {"messages": turns(Q, A), key: []}]
    for path in write("a.jsonl", rows), write("a.csv", table(rows)):
        records, report = read(path)
        assert (records, report.skipped) == ([exchange("q", "a")], 1) and f"comes with {key}" in report.notes()[0]
    assert read(write("b.jsonl", [{"text": "t", key: "a.png"}]))[0] == ["t"]


def test_numbered_options_count_from_0_if_any_answer_is_0(write, read):
    rows = [{"premise": "P.", "question": "q", "choice1": "x", "choice2": "y", "label": n} for n in [1] * 150 + [0]]
    assert read(write("a.jsonl", rows))[0][-2:] == [Choice("q\n\nP.", ("x", "y"), n) for n in (1, 0)]
    assert read(write("b.jsonl", [options("A B C", {"answer": n}) for n in (2, 3)]))[0][0] == METALS


def test_two_operands_are_no_options(write, read):
    assert read(write("a.jsonl", [{"question": "q", "a": 2, "b": 3, "answer": 5}]))[0] == [exchange("q", "5")]


def test_squad_as_it_is_published(write, read):
    def asked(question, *answers):
        return {"question": question, "answers": [{"text": answer} for answer in answers]}

    paragraphs = [{"context": "c", "qas": [asked("q", "a"), asked("none")]}, {"context": "d", "qas": [asked("r", "b")]}]
    path = write("a.json", json.dumps({"version": "2", "data": [{"title": "T", "paragraphs": paragraphs}]}, indent=1))
    records, report = read(path)
    assert (records, report.skipped) == ([exchange("q\n\nc", "a"), exchange("r\n\nd", "b")], 1)
    assert read(path, prompt_format="{title}: {question}", output_key="answers.0.text")[0][1] == exchange("T: r", "b")
    assert read(path, text_key="context")[0] == ["c", "d"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "are the same"),
        ({"prompt": "q", "chosen": "a", "rejected": "a \n"}, "are the same"),
        ({"prompt": "q", "chosen": "a", "rejected": ""}, "rejected is empty"),
        ({"chosen": turns(*EARLIER), "rejected": turns(Q, B)}, "do not answer the same prompt"),
        ({"chosen": [*turns(*EARLIER, Q), turns(A)[0] | {"weight": 0}], "rejected": turns(*EARLIER, Q, B)}, "weight 1"),
        ({"chosen": "The cat.", "rejected": "The dog."}, "no prompt"),
        ({"post": "Why?", "chosen": "I would say yes.", "rejected": "I would say no."}, "no prompt"),
        ({"prompt": "q", "chosen": repr(turns(A)), "rejected": repr(turns(B))}, "not valid JSON"),
    ],
)
def test_a_bad_pair_is_skipped(write, read, row, reason):
    records, report = read(write("a.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}] * 2 + [row]))
    assert records == [PREFERENCE] * 2 and reason in report.notes()[0]


def test_a_misspelt_side_is_named(write, read):
    with pytest.raises(UzaleatError, match=r"has the column chosen, but none called rejected.*rejcted"):
        read(write("a.csv", "prompt,chosen,rejcted\nq,a,b\n"))


@pytest.mark.parametrize("headings", ["Q,A", "Questions,Answers", "Question,Answers"])
def test_a_spreadsheets_headings(write, read, headings):
    assert read(write("a.csv", f"{headings}\nWhy?,So.\n"))[0] == [exchange("Why?", "So.")]


def test_answers_that_are_marked_or_rated_are_not_all_learned_in_silence(write, read, learn):
    assert learn(write("a.csv", "Prompt,Response,Good\nq,a,TRUE\nq,b,FALSE\n")) == [exchange("q", "a")]
    for worst, count in (1, 1), (5, 0):
        notes = read(write("b.csv", f"Prompt,Response,Rating\nq,a,5\nq,b,{worst}\n"))[1].notes()
        assert sum("every answer is learned, whatever its Rating" in note for note in notes) == count


def test_a_full_stop_leaves_a_label_one(write, read):
    assert read(write("a.csv", "text,category\na,tin\nb,wax.\n"))[0] == [
        LabelledText("a", "tin"),
        LabelledText("b", "wax."),
    ]


def test_a_column_that_repeats_is_suggested_as_the_labels(write, read):
    rows = "".join(f"It was the best of all {n} hotels that we saw.,{n % 2 + 4}\n" for n in range(6))
    with pytest.raises(UzaleatError, match="For labels, try: --input-key review --output-key rating"):
        read(write("a.csv", "review,rating\n" + rows))


def test_only_the_chosen_answer_is_learned(write, learn):
    (example,) = learn(write("a.jsonl", [record_json(LONG_PREFERENCE)]), system="s")
    assert [(m.content, m.is_learned) for m in example.messages] == [*((x, False) for x in "shrq"), ("a", True)]


@pytest.mark.parametrize("words", ["True False", "TRUE FALSE", "WAHR FALSCH", "1 0", "1.0 0.0", "yes no", "👍 👎"])
def test_thumbs_as_tables_spell_them(write, read, learn, words):
    up, down = words.split()
    rows = [{"ask": "q", "output": f"{n}", "label": label} for n, label in enumerate([up] * 150 + [down, ""])]
    records, report = read(path := write("a.csv", table(rows)), input_key="ask")
    assert (len(records), report.skipped) == (151, 1) and "1 of them are marked as bad" in report.lines()[1]
    assert learn(path, input_key="ask", output_key="output") == [exchange("q", f"{n}") for n in range(150)]


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 2], ["good", "sport", "no"]])
def test_classes_are_no_thumbs(write, read, labels):
    rows = [{"prompt": "q", "completion": "a", "label": label} for label in labels]
    assert read(write("a.jsonl", rows))[0] == [exchange("q", "a")] * 3


@pytest.mark.parametrize("down", ["down", "Bad", "thumbs down", "👎🏽", "false", "dislike"])
@pytest.mark.parametrize("others", [[""], ["neutral", "up", ""], ["So-so, I thought."] * 150])
@pytest.mark.parametrize("count", [1, 200])
def test_a_row_marked_down_is_never_learned_whatever_the_others_hold(write, learn, down, others, count):
    rows = [{"prompt": "q", "response": "a", "feedback": other} for other in others]
    rows += [{"prompt": "q", "response": "b", "feedback": down}] * count
    assert learn(write("a.csv", table(rows))) == [exchange("q", "a")] * len(others)


@pytest.mark.parametrize("row", [{"premise": "p", "hypothesis": "h"}, {"text": "t"}, {"question": "q"}])
@pytest.mark.parametrize(
    ("labels", "skipped"),
    [([-1, 0, 1, 2], 1), (["-", "same", "other"], 1), ([-1, 1], 0), ([-1, 0, 1], 0), ([-1, 2, -2], 0), (["-", "+"], 0)],
)
def test_a_placeholder_is_no_label(write, learn, row, labels, skipped):
    examples = learn(write("a.jsonl", [row | {"label": label} for label in labels]))
    assert [example.messages[-1].content for example in examples] == list(map(str, labels[skipped:]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"answers": ["No Answer Present."]}, "only the placeholder"),
        ({"answers": {"spans": ["a"]}}, "no part called text; name the part to learn with --output-key"),
        ({"answers": {"text": []}}, "answers is empty"),
        ({"context": {"title": ["T"]}}, "context is nested.*--prompt-format.*--input-key"),
    ],
)
def test_a_question_that_cannot_be_read_says_why(write, read, change, reason):
    with pytest.raises(UzaleatError, match=reason):
        read(write("a.jsonl", [{"question": "q", "answers": ["a"]} | change]))


def test_a_list_of_passages_follows_the_prompt(write, read):
    row = {"question": "q", "context": ["c", "d"], "answer": "a"}
    assert read(write("a.jsonl", [row]))[0] == [exchange("q\n\nc\n\nd", "a")]


def test_long_text_that_is_left_out_is_a_warning_unless_a_flag_chose(write, read, tokenizer):
    task = "Write a function that gives twice the number it gets."
    row = {"text": task, "code": "def twice(n):\n    return 2 * n", "title": "Twice!", "again": f"Task: {task}"}
    (note,) = read(path := write("a.jsonl", [row]))[1].notes()
    assert "a.jsonl: the text in code is left out" in note and "--output-key" in note
    assert [prepare(Source((path,)), tokenizer=tokenizer).report.notes() for _ in range(2)] == [[note]] * 2
    assert read(path, text_key="text")[1].notes() == []


def test_a_thumb_is_not_taken_for_a_missing_answer(write, read):
    row = {"prompt": "q", "completion": "a", "label": True}
    assert read(write("a.jsonl", [row, row, row | {"completion": ""}, {"prompt": "q", "label": True}]))[1].skipped == 2
    assert read(write("a.jsonl", [{"prompt": "q", "label": True}, row]))[1].skipped == 1
    with pytest.raises(UzaleatError, match="completion is empty"):
        read(write("b.jsonl", [row | {"completion": ""}]))


def test_a_row_may_have_more_parts_than_is_usual(write, read):
    rows = [{"chosen": turns(Q, A), "rejected": turns(Q, B)}] * 2 + [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    assert read(write("a.jsonl", rows))[0] == [PREFERENCE] * 3


def test_a_thumb_down_is_not_counted_as_too_short(tokenizer):
    report = prepare(Source((str(CASES / "thumbs.jsonl"),)), tokenizer=tokenizer).report
    assert (report.records, report.files[0].thumbs_down, report.notes()) == (2, 1, [])


def test_what_gives_nothing_to_learn_is_refused(write, learn):
    with pytest.raises(UzaleatError, match="marked as bad"):
        learn(write("a.jsonl", [{"prompt": "q", "completion": "a", "label": False}]))
    with pytest.raises(UzaleatError, match=r"b\.jsonl:1: a pair of texts .* --input-key and --output-key"):
        learn(path := write("b.jsonl", [{"query": "q", "passage": "p"}]))
    assert learn(path, input_key="query", output_key="passage") == [exchange("q", "p")]


def test_labels_and_scores_are_learned_as_answers(write, learn):
    rows = [{"sentence1": "p", "sentence2": "h", "score": 4.0}, {"premise": "p", "hypothesis": "h", "label": "same"}]
    assert learn(write("a.jsonl", rows)) == [exchange("p\n\nh", "4"), exchange("p\n\nh", "same")]
    assert learn(write("b.jsonl", [{"text": "t", "label": 0}]), system="s") == [exchange("t", "0").with_system("s")]


def test_a_category_is_a_label_if_it_varies(write, read):
    rows = [{"text": f"t{n}", "category": "xy"[n > 200]} for n in range(202)]
    assert read(write("a.jsonl", rows))[0][-2:] == [LabelledText("t200", "x"), LabelledText("t201", "y")]
    assert read(write("b.jsonl", rows[:3]))[0] == ["t0", "t1", "t2"]


def test_the_command_shows_a_pair(script):
    shown = script("data", CASES / "pairs.jsonl").stdout
    assert "preference pair (prompt, chosen, rejected)" in shown and "assistant, rejected:\n  | A banana." in shown


def test_real_files(real_data, read, learn):
    rows = json.loads((path := real_data / "preference/llamafactory_dpo.json").read_bytes())
    learned = [[m.content for m in example.messages if m.is_learned] for example in learn(path, strict=True)]
    assert learned == [[row["chosen"]["value"]] for row in rows] and len(rows) == 300
    rows = json.loads((path := real_data / "preference/llamafactory_kto.json").read_bytes())
    assert list(map(record_json, read(path, strict=True)[0])) == rows and len(rows) == 300
    with (path := real_data / "labels/banking77_train.csv").open(encoding="utf-8", newline="") as file:
        assert read(path, strict=True)[0] == [LabelledText(*row.values()) for row in csv.DictReader(file)]
