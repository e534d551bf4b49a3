"""RWKV's World tokenizer: its vocabulary file, and its chat format."""

import json
import re
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.byte_level import byte_characters
from uzaleat.tokenizer.longest_match import MAX_TOKEN_BYTES, MAX_VOCABULARY_BYTES, layout_of
from uzaleat.tokenizer.tokenizer_json import check_size, parse_backend

FILE_NAME = "rwkv_vocab_v20230424.txt"
END_OF_TEXT = "<|rwkv_tokenizer_end_of_text|>"  # token 0, which the file does not list
FIRST_LINE = re.compile(rb"1 b?['\"]")
MAX_LINES = 2**18

# A blank line ends a turn, so none may stand within one. Without Jinja, llama.cpp knows the format by the comment.
TEMPLATE = r"""
{#- rwkv-world -#}
{%- macro turn(role, text) -%}
    {{ role + ': ' + text.replace('\r\n', '\n').split('\n') | select('ne', '') | join('\n') | trim + '\n\n' }}
{%- endmacro -%}
{%- macro answer(message) -%}
    {%- if message.reasoning_content or enable_thinking -%}
        {{ '<think>\n' + (message.reasoning_content or '') + '\n</think>\n' }}
    {%- endif -%}
    {{ message.content or '' }}
    {%- for call in message.tool_calls or [] -%}
        {{ '\n<tool_call>\n{"name": ' + call.function.name | tojson }}
        {{- ', "arguments": ' + call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor -%}
{%- endmacro -%}
<|rwkv_tokenizer_end_of_text|>
{%- if tools -%}
    {{ turn('System', 'Tools:\n' + tools | map(attribute='function') | list | tojson) }}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {{ turn('Assistant', answer(message)) }}
    {%- elif message.role == 'tool' -%}
        {%- set result = turn('User', '<tool_response>\n' + message.content + '\n</tool_response>') -%}
        {%- set is_later = not loop.first and messages[loop.index0 - 1].role == 'tool' -%}
        {%- set is_earlier = not loop.last and messages[loop.index0 + 1].role == 'tool' -%}
        {{ result[(6 if is_later else 0):-1] + ('' if is_earlier else '\n') }}
    {%- else -%}
        {{ turn(message.role | capitalize, message.content) }}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{ 'Assistant: <think>' if enable_thinking else 'Assistant:' }}
{%- endif -%}
""".strip()

# An id, a literal of Python as repr() writes it, and its length in bytes.
_LINE = re.compile(r"""([0-9]{1,9}) (b?)(['"])(.+)\3 ([0-9]{1,9})\r?""")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.?)")
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def _unescaped(found: re.Match[str]) -> str:
    return _SHORT_ESCAPES.get(found[1]) or chr(int(found[1][1:], 16))


def _token(line: str, index: int) -> bytes:
    if not (found := _LINE.fullmatch(line)) or int(found[1]) != index:
        raise ValueError
    token = _ESCAPE.sub(_unescaped, found[4]).encode("latin-1" if found[2] else "utf-8")
    if len(token) != int(found[5]):
        raise ValueError
    return token


def world_backend(data: bytes, name: str) -> Any:
    """From the content of the vocabulary file. Errors call it `name`."""
    check_size("lines in a vocabulary of RWKV", data.count(b"\n"), MAX_LINES)
    check_size("bytes in the file of that", len(data), 8 * MAX_VOCABULARY_BYTES)
    vocab, alphabet = {END_OF_TEXT: 0}, byte_characters()
    for index, line in enumerate(data.rstrip().split(b"\n"), 1):
        try:
            token = _token(line.decode(), index).decode("latin-1").translate(alphabet)
        except ValueError as error:
            expected = f"{index}, a quoted token and its length in bytes"
            raise UzaleatError(f"{name} is cut off or damaged: line {index:,} should hold {expected}") from error
        if vocab.setdefault(token, index) != index:
            raise UzaleatError(f"{name} is damaged: line {index:,} repeats token {vocab[token]:,}")
    if not vocab.keys() >= set(alphabet):
        raise UzaleatError(f"{name} is cut off or damaged: it lacks a token for some of the 256 bytes")
    check_size("bytes in a token of RWKV", max(map(len, vocab)), MAX_TOKEN_BYTES)
    check_size("bytes in all tokens of RWKV", sum(map(len, vocab)), MAX_VOCABULARY_BYTES)
    backend = parse_backend(json.dumps(layout_of(vocab)))
    backend.add_special_tokens([END_OF_TEXT])
    return backend
