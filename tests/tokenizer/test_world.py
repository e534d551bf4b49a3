"""RWKV's World tokenizer gives the ids of the `rwkv` package, and its chats have the published format."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers

from tests.tokenizer.chats import learned, prompt_ids
from tests.tokenizer.test_published_templates import ASKED, CALL, DIALOGUES, RESULT, THOUGHT, TIDE, TOLD
from uzaleat import UzaleatError
from uzaleat.data.preparing.tokenizing import SpanEncoder, short_spans
from uzaleat.generation.logits_processors import Schemas
from uzaleat.generation.sequence import SequenceState
from uzaleat.options import SamplingOptions
from uzaleat.tokenizer import Dialogue, Message, Tokenizer, tokenizer_json, world
from uzaleat.tokenizer.chat_template import Span
from uzaleat.tokenizer.dialogue import exchange

rwkv = pytest.importorskip("rwkv.rwkv_tokenizer")
pytestmark = pytest.mark.xdist_group("world")

VOCABULARY = Path(rwkv.__file__).with_name(world.FILE_NAME)
BYTES = [f"{byte + 1} {bytes([byte])!r} 1" for byte in range(256)]
AWKWARD = [
    "",
    "Hello, wörld! 你好，\n世界。\n\nПривет 🙂👩‍👩‍👧 \U0010ffff",
    " " * 1000 + "x\t\t\r\n\n\n\n" + "-" * 333,
    f"{world.END_OF_TEXT} is text here, as are \\x00, \0 and \x1c \x85 \xa0 \u2028 .",
    "".join(map(chr, range(0x800))),
    "(?:a|b)[^c-d]{2}\\.*+$&&",
]


@pytest.fixture(scope="module")
def ours():
    return Tokenizer.from_dict(json.loads(json.dumps(Tokenizer.from_file(VOCABULARY).to_dict())))


@pytest.fixture(scope="module")
def theirs():
    return rwkv.TRIE_TOKENIZER(VOCABULARY)


def shuffled(theirs, count):
    """Tokens and their beginnings run together, where a longer match often fails late."""
    draw = random.Random(0)
    tokens = draw.choices(list(theirs.token2idx), k=count)
    return b"".join(token[: draw.choice([None, -1, 2])] for token in tokens).decode(errors="ignore")


def test_text_gets_the_ids_of_the_rwkv_package_and_comes_back(ours, theirs):
    assert (ours.vocab_size, ours.control_ids, ours.stop_ids, ours.start_id) == (65530, (0,), (0,), 0)
    assert ours.byte_lengths.tolist() == [0, *map(len, theirs.idx2token.values())]
    for text in *AWKWARD, shuffled(theirs, 3000):
        ids, stream = ours.encode_prompt(text), ours.stream()
        assert ids == theirs.encode(text)
        assert ours.decode([0, *ids]) == "".join(map(stream.push, ids)) + stream.finish() == text


@pytest.mark.parametrize("count", [20_000, pytest.param(10**6, marks=pytest.mark.full)])
def test_long_text_is_cut_where_no_token_is(ours, theirs, count):
    mixed = shuffled(theirs, count)
    for text in "".join(topics.values())[: 4 * count], mixed, "".join(mixed.split()), " " * 70_001:
        parts = SpanEncoder(ours, 1000).encode([*short_spans([Span(text, True)], ours)])
        assert ours.encode(text) == np.frombuffer(b"".join(parts), np.int32).tolist() == theirs.encode(text)


def test_the_library_alone_reads_it(ours, theirs):
    plain = tokenizers.Tokenizer.from_str(ours.to_dict()["tokenizer"])
    assert plain.encode(AWKWARD[1]).ids == theirs.encode(AWKWARD[1])


def small(*more):
    return Tokenizer.from_bytes("\n".join([*BYTES, *more]).encode(), "vocab.txt")


def test_only_the_pattern_of_its_own_vocabulary_is_trusted(monkeypatch):
    asked, stored = [], small("257 'ab' 2").to_dict()
    monkeypatch.setattr(tokenizer_json._sandbox, "call", lambda *arguments: asked.append(arguments))
    assert Tokenizer.from_dict(stored).encode("abb") == [257, 99] and not asked
    Tokenizer.from_dict(stored | {"tokenizer": stored["tokenizer"].replace("(?:b|)", "(?:b+b+|)")})
    assert asked


def test_a_token_may_span_words():
    tokenizer = small("257 'a b' 3", '258 "é\'\\u2028\\\\" 7')
    assert tokenizer.encode("a b" * 30_000 + "é'\u2028\\") == [257] * 30_000 + [258]
    assert np.frombuffer(*SpanEncoder(tokenizer, 10).encode([Span("a b c", True)]), np.int32).tolist() == [257, 33, 100]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("257 'a' + 'b' 2", "line 257 should hold 257, a quoted token"),
        ("257 __import__('os').getcwd() 2", "line 257"),
        ("257 'ab' 3", "line 257"),
        ("300 'ab' 2", "line 257"),
        (r"257 '\N{DASH}\' 2", "line 257"),
        (r"257 '\ud800' 3", "line 257"),
        ("257 'a' 1", "line 257 repeats token 98"),
        (f"257 '{'a' * 257}' 257", "limit for bytes in a token of RWKV is 256"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_refused(line, message):
    with pytest.raises(UzaleatError, match=message):
        small(line)
    with pytest.raises(UzaleatError, match="lacks a token for some of the 256 bytes"):
        Tokenizer.from_bytes("\n".join(BYTES[:100]).encode(), "vocab.txt")


def test_a_dialogue_has_the_published_format_and_its_answers_are_scored(ours, theirs):
    messages = exchange(" One.\r\n\r\nTwo.\n", "好。").with_system("Be brief.").messages
    messages += exchange(world.END_OF_TEXT, "A\n\n\nB\n").messages
    opening = "System: Be brief.\n\nUser: One.\nTwo.\n\nAssistant:"
    parts = [opening, " 好。\n\n", f"User: {world.END_OF_TEXT}\n\nAssistant:", " A\nB\n\n"]
    ids, scored = learned(ours, *messages)
    assert ids == [0, *theirs.encode("".join(parts))]
    assert scored == [False, *(bool(at % 2) for at, part in enumerate(parts) for _ in theirs.encode(part))]
    assert prompt_ids(ours, *messages[:2]) == [0, *theirs.encode(opening)]


def test_reasoning_and_tools_are_written_as_the_models_learned_them(ours):
    calling = Message("assistant", "", reasoning="I will\n\nlook.", tool_calls=(CALL, CALL))
    call = (
        f"\n<tool_call>\n{json.dumps({'name': 'tide', 'arguments': CALL.arguments}, ensure_ascii=False)}\n</tool_call>"
    )
    result = f"<tool_response>\n{RESULT.content}\n</tool_response>\n"
    assert ours.decode(ours.chat_prompt(Dialogue((ASKED, calling, RESULT, RESULT), (TIDE,))).ids) == (
        f"System: Tools:\n{json.dumps([TIDE['function']])}\n\nUser: {ASKED.content}\n\n"
        f"Assistant: <think>\nI will\nlook.\n</think>{call}{call}\n\nUser: {result}{result}\nAssistant:"
    )
    thinking = ours.with_template(ours.chat_template, {"enable_thinking": True})
    for answer, text in (THOUGHT, f"\n{THOUGHT.reasoning}\n</think>\nNo."), (TOLD, f"\n</think>\n{TOLD.content}"):
        ids, scored = learned(thinking, ASKED, answer)
        assert ids[: scored.index(True)] == prompt_ids(thinking, ASKED)
        assert ours.decode(ids[scored.index(True) :]) == f"{text}\n\n"
    for layout in ours.lay_out([*DIALOGUES.values()]):
        assert (len(layout.sequences), layout.losses, layout.refusal) == (1, [], None)


def written(tokenizer, pieces, is_reply):
    state, tokens = (
        SequenceState(tokenizer, [0], SamplingOptions(), 99, is_reply=is_reply),
        map(tokenizer.encode, pieces),
    )
    shown = "".join(state.add(token) for (token,) in tokens if not state.is_finished)
    assert shown == state.text
    return shown, state.stopped


@pytest.mark.parametrize("ending", [["。", "\n\n"], ["。\n", "\n"], ["。", "\n\n\n"], ["。", "\n", "\n "]])
def test_a_blank_line_ends_a_reply_however_it_is_spelled_and_ends_no_other_text(ours, ending):
    pieces = [" One", "\n", " two", *ending, "User"]
    assert written(ours, pieces, is_reply=True) == ("One\n two。", True)
    assert written(ours, pieces, is_reply=False) == ("".join(pieces), False)


def test_under_chatml_a_blank_line_is_text():
    assert written(small().with_chatml(), " a\n\nb", is_reply=True) == (" a\n\nb", False)


def test_a_schema_forces_the_tokens_that_the_text_has(ours, theirs):
    value = {"temperature": "überall 世界", "remarks": None}
    schema, ids, ended = Schemas(ours).start({"const": value}), [], False
    while not ended:
        ids.append(int(schema.adjusted(np.zeros(ours.vocab_size, np.float32)).argmax()))
        ended = schema.ends_with(ids[-1])
    assert ids == theirs.encode(json.dumps(value, ensure_ascii=False))
