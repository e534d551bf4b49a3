"""Tools, calls, results, reasoning and weights are kept as structure, however the data spells them."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.data.records import BadRecordError, key_of, texts_of
from uzaleat.data.schema.messages import read_tools, read_turns
from uzaleat.tokenizer.dialogue import Dialogue, Message, ToolCall

CASES = Path(__file__).parent / "cases"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "The next high tide.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ASKED = {"role": "user", "content": "q"}
CALL = {"name": "tide", "arguments": {"port": "Cork", "day": None}}
CALLED = Message("assistant", "", tool_calls=(ToolCall(**CALL),))


def tide(port, time, answer, call=None):
    messages = (
        Message("user", f"When is high tide in {port}?"),
        Message("assistant", "", tool_calls=(ToolCall("tide", {"port": port}, call),)),
        Message("tool", f'{{"time": "{time}"}}', tool_call_id=call),
        Message("assistant", answer),
    )
    return Dialogue(messages, (TOOL,))


def test_tool_cases(read):
    assert read(CASES / "tool_turns.jsonl")[0] == [tide("Łeba", "14:05", "At five past two.", "call_0001")]
    assert read(CASES / "sharegpt_tools.json")[0] == [tide("Cork", "09:40", "At twenty to ten.")]
    calls = [record.messages[1].tool_calls for record in read(CASES / "tool_arguments.parquet")[0]]
    assert calls == [(ToolCall("tide", {"port": "Cork"}),), (ToolCall("wind", {"days": 1}),)]


def test_reasoning_and_weight_cases(read):
    reasoned = Message("assistant", "No.", reasoning="7 times 13 is 91.")
    inline = Message("assistant", "<think>\n3 times 19 is 57.\n</think>\n\nNo.")
    assert [record.messages[1] for record in read(CASES / "reasoning.jsonl")[0]] == [reasoned, inline]
    assert read(CASES / "value_parts.jsonl")[0] == [Dialogue((Message("user", "Is 91 prime?"), reasoned))]
    (record,) = read(CASES / "turn_weights.jsonl")[0]
    assert [message.is_learned for message in record.messages] == [False, False, False, True]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}, [CALLED]),
        ({"role": "assistant", "tool_calls": json.dumps([CALL])}, [CALLED]),
        ({"role": "assistant", "function_call": CALL | {"arguments": json.dumps(CALL["arguments"])}}, [CALLED]),
        (
            {"role": "assistant", "content": [{"type": "tool_use", "name": "tide", "input": CALL["arguments"]}]},
            [CALLED],
        ),
        (
            {"from": "function_call", "value": json.dumps([CALL] * 2)},
            [Message("assistant", "", 1, "", CALLED.tool_calls * 2)],
        ),
        (
            {"from": "function_call", "value": "<think>t</think>\n" + json.dumps(CALL)},
            [Message("assistant", "<think>t</think>\n", tool_calls=CALLED.tool_calls)],
        ),
        (
            {"role": "assistant", "content": "a", "tool_calls": [{"name": "f\ud800", "arguments": "", "id": 7}]},
            [Message("assistant", "a", tool_calls=(ToolCall("f\ufffd", {}, "7"),))],
        ),
        ({"role": "function", "name": "tide", "content": "r"}, [Message("tool", "r", name="tide")]),
        ({"role": "tool", "content": {"at": "Łeba"}}, [Message("tool", '{"at": "Łeba"}')]),
        ({"role": "tool", "content": [{"type": "text", "text": "r"}]}, [Message("tool", "r")]),
        ({"role": "tool", "content": None}, [Message("tool", "")]),
        (
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"}, "and?"]},
            [Message("tool", "r", tool_call_id="1"), Message("user", "and?")],
        ),
        *(
            ({"role": "assistant"} | fields, [Message("assistant", "a", reasoning="t")])
            for fields in (
                {"content": "a", "reasoning": "t"},
                {"content": "a", "thinking": "t"},
                {"content": [{"type": "thinking", "thinking": "t", "signature": "x"}, {"type": "text", "text": "a"}]},
            )
        ),
        ({"role": "assistant", "content": "a", "loss_weight": 0.0}, [Message("assistant", "a", 0)]),
    ],
)
def test_what_a_turn_holds(turn, expected):
    assert read_turns([turn], "messages") == expected


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ({"from": "function_call", "value": "tide(Cork)"}, "not a JSON object with a name"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"port": "Co'}}, "not valid JSON"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": NaN}'}}, "holds nan"),
        ({"role": "assistant", "reasoning": "t"}, "is empty"),
        ({"role": "assistant", "content": "a", "loss_weight": 0.5}, "neither 0 nor 1"),
        ({"role": "user", "content": "q", "images": ["a.png"]}, "comes with images"),
        ({"role": "tool", "content": [{"type": "image", "source": {}}]}, "type 'image'"),
    ],
)
def test_a_turn_that_would_teach_the_wrong_thing_is_refused(turn, reason):
    with pytest.raises(BadRecordError, match=reason):
        read_turns([turn], "messages")


@pytest.mark.parametrize(
    "tool",
    [
        TOOL,
        FUNCTION,
        json.dumps(TOOL),
        {"type": "function"} | FUNCTION,
        FUNCTION | {"parameters": json.dumps(SCHEMA)},
        {"name": "tide", "description": "The next high tide.", "input_schema": SCHEMA},
    ],
)
def test_tools_take_one_form_in_the_order_written(tool):
    assert json.dumps(read_tools([tool])) == json.dumps([TOOL])


def test_parquet_adds_no_properties_to_a_tool(tmp_path, read):
    tools = [TOOL, {"type": "function", "function": {"name": "wind", "parameters": {"properties": {"n": {"max": 3}}}}}]
    rows = [{"prompt": "q", "answer": "a", "tools": [tool]} for tool in tools]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert [record.tools[0] for record in read(path)[0]] == tools


def test_calls_and_reasoning_count_as_text():
    cork, bray = (tide(port, "1", "a") for port in ("Cork", "Bray"))
    assert texts_of(cork)[:3] == [
        json.dumps(TOOL),
        cork.messages[0].content,
        json.dumps(CALL | {"arguments": {"port": "Cork"}}),
    ]
    assert texts_of(Dialogue((Message("assistant", "a", reasoning="t"),))) == ["t", "a"]
    assert key_of(Dialogue(cork.messages[1:])) != key_of(Dialogue(bray.messages[1:]))


def test_real_tool_calls(real_data, read):
    records, _ = read(path := real_data / "chat/llamafactory_glaive_tools.json", strict=True)
    for record, row in zip(records, json.loads(path.read_bytes()), strict=True):
        written = [json.loads(turn["value"]) for turn in row["conversations"] if turn["from"] == "function_call"]
        assert [call.to_json()["function"] for m in record.messages for call in m.tool_calls] == written
        assert [tool["function"] for tool in record.tools] == json.loads(row["tools"])


def tagged(tag, *values):
    return "\n".join(f"<{tag}>\n{json.dumps(value)}\n</{tag}>" for value in values)


def hermes(system, answer):
    turns = {"system": system, "human": "q", "gpt": answer, "tool": tagged("tool_response", 1, 2)}
    return {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}


@pytest.mark.parametrize(
    ("listed", "beside"),
    [(json.dumps([TOOL]), {}), (json.dumps(TOOL), {}), (repr([TOOL]), {"tools": json.dumps([TOOL])})],
)
def test_tools_calls_and_results_in_tags_become_structure(write, read, listed, beside):
    row = hermes(f"See <tools> </tools>.\n<tools>\n{listed}\n</tools>", "Wait.\n" + tagged("tool_call", CALL, CALL))
    messages = (
        Message("system", "See <tools> </tools>."),
        Message("user", "q"),
        Message("assistant", "Wait.", tool_calls=CALLED.tool_calls * 2),
        *(Message("tool", result) for result in "12"),
    )
    assert read(write("a.jsonl", [row | beside]))[0] == [Dialogue(messages, (TOOL,))]


@pytest.mark.parametrize("answer", ["<tool_call>{broken</tool_call>", tagged("tool_call", CALL) + " is the form."])
def test_tags_that_do_not_parse_wholly_stay_text(write, read, answer):
    row = hermes(tagged("tools", [TOOL]), answer)
    (dialogue,), _ = read(write("a.jsonl", [row]))
    assert [message.content for message in dialogue.messages] == [turn["value"] for turn in row["conversations"]]


def test_a_tag_in_a_row_without_tools_stays_text(write, read):
    (dialogue,), _ = read(write("a.jsonl", [{"question": "q", "answer": tagged("tool_call", CALL)}]))
    assert dialogue.messages[1] == Message("assistant", tagged("tool_call", CALL))


def test_answers_may_be_calls(write, read):
    row = {"query": "q", "answers": json.dumps([CALL]), "tools": json.dumps([FUNCTION])}
    assert read(write("a.jsonl", [row]))[0] == [Dialogue((Message("user", "q"), CALLED), (TOOL,))]
