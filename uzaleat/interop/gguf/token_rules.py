"""What llama.cpp knows of tokenizers by name, and how a GGUF spells tokens. Import and export both read it."""

import base64
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from uzaleat.tokenizer.byte_level import byte_characters
from uzaleat.tokenizer.tokenizer_json import WORD_PATTERNS

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MAX_TOKENS = 2**20
SPACE = "▁"
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
NO_MERGE = "\u2400 \u2400"  # llama.cpp needs a merge, even if it joins what no text is spelled with
MARKING_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPENDING_SPACE = {"type": "Prepend", "prepend": SPACE}
UNCASED = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
PHI3_NAME, PHI3_UNSTRIPPED = re.compile("phi-?3", re.IGNORECASE), {"<unk>", "<s>", "<|endoftext|>"}


class Splitter(NamedTuple):
    """A pre-tokenizer of byte-level BPE."""

    steps: tuple[str, ...]  # each is "digits", GPT-2's "words", plain "bytes", or a pattern
    ignores_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # where the file does not say


def _pattern(name: str, ignores_merges: bool = False) -> Splitter:
    return Splitter((WORD_PATTERNS[name], "bytes"), ignores_merges, adds_bos=ignores_merges)


# By the values of tokenizer.ggml.pre. An export writes the first name of its row.
_SPLITTERS = {
    "gpt-2 phi-2 mpt olmo jais modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code "
    "gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitter(("words",)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitter(("digits", "words")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _pattern("llama-bpe", True),
    "dbrx smaug-bpe": _pattern("llama-bpe"),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 solar-open": _pattern("qwen2"),
    "qwen35": _pattern("qwen35"),
    "tekken pixtral": _pattern("tekken", True),
    "gpt-4o llama4 kanana2 minimax-m2": _pattern("gpt-4o"),
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS.items() for name in names.split()}
# Ollama's converter names no pre-tokenizer for these, since its engine goes by the architecture.
SPLITTER_OF_ARCHITECTURE = {"mistral3": "tekken", "qwen2": "qwen2", "qwen3": "qwen2", "qwen35": "qwen35"}
SPLITTER_OF_ARCHITECTURE |= {"lfm2": "lfm2", "gpt2": "gpt-2"}

# The keys of special ids, by the names that templates use. The second spelling is the format's own.
ROLES = {f"{role}_token": f"{role}_token_id" for role in ("bos", "eos", "cls", "mask")}
ROLES |= {"unk_token": "unknown_token_id", "sep_token": "seperator_token_id", "pad_token": "padding_token_id"}
END_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"
_END_TOKENS = (
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> <|endoftext|> "
    "<|end_of_text|> </s> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<｜end▁of▁sentence｜>"
)
_FILL_IN_ENDS = {  # of code models: each key, and the tokens that stand for it where it is absent
    "fim_pad_token_id": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep_token_id": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep_token_id": "<|file_sep|>",
}


def llama_cpp_ends(keys: Mapping[str, Any], id_of: Callable[[str], int | None]) -> list[int]:
    """The ids that end generation in llama.cpp: those that `keys` name, and the tokens that it knows by sight."""
    known = {token: i for token in _END_TOKENS.split() if (i := id_of(token)) is not None}
    if "<|tool_response>" in known:  # in Gemma 4, this is a tag of HTML
        known.pop("</s>", None)
    if known.keys() & {"<|call|>", "<|calls|>"} and known.keys() & {"<|return|>", "<|flush|>"}:  # it ends a channel
        known.pop("<|end|>", None)
    ends = [*map(keys.get, END_KEYS), *known.values()]
    for key, tokens in _FILL_IN_ENDS.items():
        ends.append(keys.get(key, next((i for i in map(id_of, tokens.split()) if i is not None), None)))
    return [i for i in dict.fromkeys(ends) if i is not None]


_ALPHABET = byte_characters()
_AS_BYTES = {ord(character): byte for byte, character in enumerate(_ALPHABET)}
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_SHORT_ESCAPES = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


def _unescaped(token: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return bytes.fromhex(found[1][1:].decode()) if found[1][1:] else _SHORT_ESCAPES.get(found[1], found[1])

    return _ESCAPE.sub(byte, token.encode()).decode("latin-1").translate(_ALPHABET)


def _escaped(token: str) -> str:
    return repr(token.translate(_AS_BYTES).encode("latin-1"))[2:-1]


def _unmarked(token: str) -> str:
    is_bracketed = len(token) > 2 and token[0] + token[-1] == "[]"  # older files leave [unused0] as it is
    return token if is_bracketed else token[1:] if token.startswith(SPACE) and token != SPACE else "##" + token


def marked(token: str, prefix: str = "##") -> str:
    """llama.cpp marks the pieces that begin a word, and WordPiece those that go on."""
    return token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else SPACE + token


class Spelling(NamedTuple):
    """Of the learned tokens. An added one is plain text on both sides."""

    read: Callable[[str], str] = str  # from a GGUF to tokenizer.json
    written: Callable[[str], str] = str


SPELLINGS = {"rwkv": Spelling(_unescaped, _escaped), "bert": Spelling(_unmarked, marked)}  # by tokenizer.ggml.model


def padding_token(index: int) -> str:
    """The name of a row of the embedding that is no token."""
    return f"[PAD{index}]"


class Origin(msgspec.Struct, omit_defaults=True):
    """What a GGUF said of its tokenizer that a tokenizer.json has no place for, so that an export says it again."""

    keys: dict[str, bool | int | str]  # those with one value, less PREFIX
    size: int  # of the vocabulary without its padding; later tokens were gained
    kinds: str  # each token's type, packed
    scores: str = ""
    tokens: dict[int, str] = {}  # those that an export would spell otherwise
    name: str = ""  # general.name, if llama.cpp tokenizes by it


def packed(values: np.ndarray[Any, Any]) -> str:
    """Each byte of the values goes in a plane of its own, which compresses far better."""
    planes = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def unpacked(text: str, dtype: str, most: int) -> np.ndarray[Any, Any]:
    size = np.dtype(dtype).itemsize
    planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), 4 * MAX_TOKENS), np.uint8)
    return np.ascontiguousarray(planes.reshape(size, -1).T).view(dtype).ravel()[:most]
