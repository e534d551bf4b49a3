"""The page of limits gives the numbers that the code holds."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from uzaleat.errors import OptionError
from uzaleat.options import SamplingOptions, TrainOptions

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
ROWS = {what: int(most.replace(",", "")) for what, most in re.findall(r"^\|[^|]*\| ([^|]+) \| (\d[\d,]*)", PAGE, re.M)}
CONSTANTS = {
    "`--config`": "config_file:MAX_BYTES",
    "`--system` message": "options:MAX_SYSTEM_CHARS",
    "Its header": "modelfile.container:MAX_HEADER_BYTES",
    "Tensors": "modelfile.container:MAX_TENSORS",
    "Its tokenizer": "modelfile.container:MAX_TOKENIZER_BYTES",
    "The pickle": "interop.hf.pickles:MAX_TABLE_BYTES",
    "Steps of the pickle": "interop.hf.pickles:MAX_STEPS",
    "Lines of RWKV": "tokenizer.world:MAX_LINES",
    "One of its tokens": "tokenizer.longest_match:MAX_TOKEN_BYTES",
    "All its tokens": "tokenizer.longest_match:MAX_VOCABULARY_BYTES",
    "Its text": "tokenizer.chat_template:MAX_TEMPLATE_CHARS",
    "What it writes": "tokenizer.rendering:MAX_FRAME_CHARS",
    "A dialogue": "tokenizer.rendering:MAX_DIALOGUE_CHARS",
    "Its sequences": "tokenizer.rendering:MAX_SEQUENCES_CHARS",
    "Processor time": "system.sandbox:MAX_SECONDS",
    "Values in its JSON": "tokenizer.tokenizer_json:MAX_JSON_VALUES",
    "Objects in its JSON": "tokenizer.tokenizer_json:MAX_JSON_OBJECTS",
    "One token": "tokenizer.tokenizer_json:MAX_TOKEN_CHARS",
    "Unused ids": "tokenizer.tokenizer_json:MAX_UNUSED_IDS",
    "Added tokens": "tokenizer.tokenizer_json:MAX_ADDED_TOKENS",
    "those together": "tokenizer.tokenizer_json:MAX_ADDED_CHARS",
    "Stop tokens": "tokenizer.tokenizer:MAX_STOP_IDS",
    "subword prefix": "tokenizer.tokenizer_json:MAX_AFFIX_CHARS",
    "WordPiece": "tokenizer.tokenizer_json:MAX_WORDPIECE_CHARS",
    "Unigram": "tokenizer.tokenizer_json:MAX_UNIGRAM_TOKEN_BYTES",
    "Distinct prefixes": "tokenizer.tokenizer_json:MAX_UNIGRAM_PREFIXES",
    "unusual rules": "tokenizer.sandbox_tasks:MAX_GROWTH",
    "line of chat": "generation.sequence:MAX_PROMPT_CHARS",
    "request's headers": "serving.limits:MAX_STALL_SECONDS",
    "Axes": "graph.shapes:MAX_RANK",
    "Elements": "graph.shapes:MAX_ELEMENTS",
    "`arange`": "graph.ops.creation:MAX_LITERAL",
    "`split`": "graph.ops.views:MAX_PARTS",
    "`attention`": "graph.ops.attention:MAX_HEAD_WIDTH",
    "`wkv7`": "graph.ops.wkv7:MAX_HEAD_WIDTH",
    "key in `linear_attention`": "graph.ops.linear_attention:MAX_KEY_WIDTH",
    "a value there": "graph.ops.linear_attention:MAX_VALUE_WIDTH",
    "state there": "graph.ops.linear_attention:MAX_STATE",
    "`causal_conv`": "graph.ops.convolution:MAX_TAPS",
    "`shift`": "graph.ops.convolution:MAX_SHIFT",
    "`cumsum`": "graph.ops.cumsum:MAX_LENGTH",
    "`matmul`": "graph.ops.matmul:MAX_BATCHED_SIDE",
    "`xor`": "graph.ops.integers:MAX_XOR_BITS",
    "`log_metric`": "monitor:MAX_METRICS",
    "`top_k`": "graph.ops.selection:MAX_WIDTH",
    "`expert_matmul`": "graph.ops.experts:MAX_EXPERTS",
    "a GPU routes": "backends.vulkan.tuning:MAX_ROUTED_ROWS",
    "in a report": "reporting.page:MAX_MODELS",
    "Its body": "serving.limits:MAX_BODY_BYTES",
    "to arrive": "serving.limits:MAX_BODY_SECONDS",
    "A prompt": "serving.limits:MAX_PROMPT_TOKENS",
    "A reply": "serving.limits:MAX_REPLY_TOKENS",
    "Messages": "serving.limits:MAX_MESSAGES",
    "Choices": "serving.limits:MAX_CHOICES",
    "Stop strings": "serving.limits:MAX_STOPS",
    "Each of those": "serving.limits:MAX_STOP_CHARS",
    "to embed": "serving.limits:MAX_EMBEDDED_TEXTS",
    "Their tokens": "serving.limits:MAX_EMBEDDED_TOKENS",
    "for a slot": "serving.limits:MAX_WAITING",
    "Connections": "serving.limits:MAX_CONNECTIONS",
}


def stated(words):
    (most,) = (most for what, most in ROWS.items() if words in what)
    return most


def test_constants():
    assert {words: stated(words) for words in CONSTANTS} == {
        words: resolve_name(f"uzaleat.{name}") for words, name in CONSTANTS.items()
    }


@pytest.mark.parametrize("name", ["hidden", "layers", "context", "vocab", "batch", "max_tokens", "threads", "lora"])
def test_flags(name):
    options = SamplingOptions if name == "max_tokens" else TrainOptions
    most = stated(f"`--{name.replace('_', '-')}`")
    options.of({name: most})
    with pytest.raises(OptionError, match=f"at most {most:,}"):
        options.of({name: most + 1})
