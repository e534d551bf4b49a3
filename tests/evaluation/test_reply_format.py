"""What a published chat template writes is read back: its tool calls, and its answer without the reasoning."""

import re

import pytest

from tests.tokenizer.published import FOLDER, published
from uzaleat.evaluation.reply_format import ReplyFormat, spelled
from uzaleat.tokenizer import Dialogue, Message, ToolCall

NAMED = "qwen3 qwen3_5_think llama3_1 mistral_nemo gemma4 lfm2_2_5 glm4moe gptoss"
UNFIT = "_training|idefics|llava|smolvlm|inkling"  # they take no plain text, or have no end token that can be guessed
EVERY = sorted(path.stem for path in FOLDER.glob("*.jinja") if not re.search(UNFIT, path.stem))
ARGUMENTS = {"port": "Łeba, (east)}", "days": [1, 2.5], "where": {"deep": True, "at": "x"}, "count": -3}
CALLS = [ToolCall("tide.next", ARGUMENTS, "call00001"), ToolCall("now", {}, "call00002")]
TOOL = {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}}


def written(tokenizer, reply):
    (layout,) = tokenizer.lay_out([Dialogue((Message("user", "Hi"), reply), ({"type": "function", "function": TOOL},))])
    spans = [span for spans in layout.sequences for span in spans if span.scored]
    return spelled(tokenizer, tokenizer.encode_spans(spans)[0])


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in NAMED.split() else pytest.mark.full) for x in EVERY])
def test_a_reply_is_read_back(tmp_path, name):
    reader = ReplyFormat(tokenizer := published(tmp_path, name))
    for reasoning in "", "Let me see.":
        text = written(tokenizer, Message("assistant", "At five.", reasoning=reasoning))
        assert reader.final(text) == "At five." and not reader.calls_in(reader.final(text))[1]
        for calls in CALLS[:1], CALLS[1:], CALLS, CALLS[::-1]:
            text = reader.final(written(tokenizer, Message("assistant", "", 1, reasoning, tuple(calls))))
            shown = [ToolCall(call.name, call.arguments) for call in calls if call.name in text]  # some write only one
            assert reader.calls_in(text)[1] == shown, text
            if "2.5" in text:
                assert len(reader.calls_in(text[: text.index("2.5")])[1]) < len(shown)
