"""Published chat templates, read from the trl package, each with a small tokenizer that has its control tokens."""

import re
from importlib.metadata import distribution
from pathlib import Path

import tokenizers

from tests.interop.checkpoints import byte_level, save_tokenizer
from uzaleat import Monitor
from uzaleat.interop.hf.checkpoint import tokenizer_alone
from uzaleat.tokenizer.tokenizer_json import WORDS

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
_CONTROL = r"<[|｜][^<>\s']+?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]+\]"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]  # which Phi's templates put together
_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # tokens, but no control tokens


def template(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def save_published(folder, name):
    backend, text = byte_level(), template(name)
    splitters = tokenizers.pre_tokenizers
    words = splitters.Split(tokenizers.Regex(WORDS.replace("DIGITS", r"\p{N}")), "isolated")
    backend.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.add_special_tokens(["<s>", "</s>", *_ROLES, *sorted(set(re.findall(_CONTROL, text)))])
    backend.add_tokens(_PLAIN)
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder, backend, chat_template=text, bos_token="<s>", eos_token="</s>")
    return folder


def published(folder, name):
    return tokenizer_alone(save_published(folder, name), Monitor())[0]
