"""A checkpoint's tokenizer, chat template and end tokens, from whichever of its files hold them."""

import json
import re
from typing import Any

import msgspec
import tokenizers

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config, read_text
from uzaleat.interop.hf.pooling_files import MODULES, TEXT_OPTIONS
from uzaleat.interop.hf.repository import Repository
from uzaleat.monitor import Monitor
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.chatml import END_OF_TEXT
from uzaleat.tokenizer.tokenizer import MAX_FILE_BYTES, added_around
from uzaleat.tokenizer.tokenizer_json import (
    MAX_JSON_VALUES,
    check_added,
    check_size,
    matches_longest,
    parse_backend,
    parse_json,
)

WORST_SCORE = -1e4
ADDED_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")}
ROBERTA_TOKENS = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")}
ROBERTA_TOKENS |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
# The special tokens of transformers' classes, which their files need not name.
CLASS_TOKENS = {"bert": BERT_TOKENS, "distilbert": BERT_TOKENS, "roberta": ROBERTA_TOKENS, "xlmroberta": ROBERTA_TOKENS}
BERT_OPTIONS = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}  # and its normalizer's
BERT_OPTIONS |= {"strip_accents": "strip_accents"}


def read_tokenizer(repository: Repository, config: Config, vocab: int, is_encoder: bool, monitor: Monitor) -> Tokenizer:
    options = repository.config("tokenizer_config.json")
    if "added_tokens_decoder" not in options.values:
        options.values |= repository.config("special_tokens_map.json").values
    template = "" if is_encoder else read_template(repository, options)
    configs = [repository.config("generation_config.json"), config]
    try:
        backend = _backend(repository, options, _class_of(options, config))
        if repository.has(MODULES) and repository.config(TEXT_OPTIONS).get("do_lower_case", False):
            _lowercase(backend)
        _add_tokens(backend, options, template, configs)
        backend = _unspellable(_within(vocab, backend, repository.title, monitor))
        tokenizer = _tokenizer(backend, options, template, configs, is_encoder)
    except (UzaleatError, KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # the library raises plain Exception, and a panic in it is not even that
        raise UzaleatError(f"the tokenizer of {repository.title} is cut off or damaged ({error!s:.200})") from error
    if max(tokenizer.vocab_size - 1, tokenizer.start_id, tokenizer.end_id) >= min(vocab, tokenizer.vocab_size):
        raise UzaleatError(f"the tokenizer of {repository.title} gives ids that its vocabulary or its model lacks")
    if not (tokenizer.stop_ids or is_encoder):
        monitor.warning(f"{repository.title} declares no end token, so the model will not stop by itself")
    try:
        return tokenizer.with_template(template, {}) if template else tokenizer
    except UzaleatError as error:
        monitor.warning(f"{repository.title} will not chat. {error}")
    return tokenizer


def read_template(repository: Repository, options: Config) -> str:
    if path := repository.file("chat_template.jinja"):
        return read_text(path, repository.title_of(path.name))
    if not isinstance(listed := options.values.get("chat_template"), list):
        return options.get("chat_template", "") or repository.config("chat_template.json").get("chat_template", "")
    named = {str(one.get("name")): one.get("template") for one in listed if isinstance(one, dict)}
    if not isinstance(template := named.get("default"), str):
        options.refuse("chat_template", "one of its templates must have the name default")
    return template


def _class_of(options: Config, config: Config) -> str:
    """The tokenizer's class in transformers, as `bert` for BertTokenizerFast."""
    name = options.get("tokenizer_class", config.get("tokenizer_class", config.get("model_type", "")))
    return re.sub("-|tokenizer(fast)?$", "", name.lower())


def _backend(repository: Repository, options: Config, kind: str) -> Any:
    usual = CLASS_TOKENS.get(kind, {})
    named = usual | _named(options)
    if path := repository.file("tokenizer.json"):
        backend = parse_backend(read_text(path, repository.title_of(path.name), MAX_FILE_BYTES))
    elif (vocab := repository.file("vocab.json")) and (merges := repository.file("merges.txt")):
        words, lines = (read_text(path, repository.title_of(path.name), MAX_FILE_BYTES) for path in (vocab, merges))
        pairs = [line for line in lines.split("\n") if line and not line.startswith("#version")]
        backend = parse_backend(json.dumps({"model": {"type": "BPE", "vocab": parse_json(words), "merges": pairs}}))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(options.get("add_prefix_space", False))
        backend.decoder = tokenizers.decoders.ByteLevel()
        _add_listed(backend, repository)
        options.values = (usual or GPT2_TOKENS) | options.values
        if usual:
            backend.post_processor = tokenizers.processors.RobertaProcessing(*_frame(backend, named))
        elif options.get("add_bos_token", False) and (start := _content(options.values["bos_token"])):
            backend.add_special_tokens([start])
            opening = [(start, backend.token_to_id(start))]
            backend.post_processor = tokenizers.processors.TemplateProcessing([start, "$A"], special_tokens=opening)
    elif usual is BERT_TOKENS and (path := repository.file("vocab.txt")):
        backend = _wordpiece(read_text(path, repository.title_of(path.name), MAX_FILE_BYTES), named)
        _add_listed(backend, repository)
    else:
        advice = "load its tokenizer with transformers and call save_pretrained, which writes one"
        raise repository.lacks("tokenizer.json, nor vocab.json and merges.txt, nor BERT's vocab.txt", advice)
    options.values = {
        role: text for role, text in usual.items() if backend.token_to_id(text) is not None
    } | options.values
    if usual is BERT_TOKENS and isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer):
        for option in BERT_OPTIONS.keys() & {name for name, value in options.values.items() if value is not None}:
            setattr(backend.normalizer, BERT_OPTIONS[option], options.get(option, False))
    if usual is ROBERTA_TOKENS and isinstance(splitter := backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = options.get("add_prefix_space", splitter.add_prefix_space)
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
        if options.get("tokenizer_class", "").startswith("LlamaTokenizer") and backend.model.byte_fallback:
            _space_as_llama(backend, options)
    return backend


def _add_listed(backend: Any, repository: Repository) -> None:
    added = repository.config("added_tokens.json").values
    check_added(list(added))
    backend.add_tokens(sorted(added, key=added.__getitem__))


def _frame(backend: Any, named: dict[str, str]) -> tuple[tuple[str, int], tuple[str, int]]:
    """The tokens after and before a text, with their ids."""
    frame = [(named[role], backend.token_to_id(named[role])) for role in ("sep_token", "cls_token")]
    if missing := [token for token, i in frame if i is None]:
        raise ValueError(f"its vocabulary lacks {missing[0]}")
    return frame[0], frame[1]


def _wordpiece(text: str, named: dict[str, str]) -> Any:
    """From a vocab.txt, which has a token on each line."""
    check_size("lines in its vocab.txt", text.count("\n"), MAX_JSON_VALUES)
    vocab = {token: i for i, token in enumerate(text.removesuffix("\n").split("\n"))}
    model: dict[str, Any] = {"type": "WordPiece", "vocab": vocab, "unk_token": named["unk_token"]}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    if named["unk_token"] not in vocab:
        raise ValueError(f"its vocabulary lacks {named['unk_token']}")
    backend = parse_backend(json.dumps({"model": model}))
    backend.normalizer, backend.decoder = tokenizers.normalizers.BertNormalizer(), tokenizers.decoders.WordPiece()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(*_frame(backend, named))
    return backend


def _lowercase(backend: Any) -> None:
    """For sentence-transformers, which puts that before the tokenizer's own normalizers unless one does it."""
    own, kinds = backend.normalizer, tokenizers.normalizers
    steps = list(own) if type(own).__name__ == "Sequence" else [own] * (own is not None)
    if not any(isinstance(step, kinds.Lowercase) or getattr(step, "lowercase", False) for step in steps):
        backend.normalizer = kinds.Sequence([kinds.Lowercase(), *steps])


def _space_as_llama(backend: Any, options: Config) -> None:
    """Sets Llama's leading space from the options, as transformers does. Old files put it before every text."""
    scheme = "always" if options.get("legacy", False) else "first"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        prepend_scheme=scheme if options.get("add_prefix_space", True) else "never", split=False
    )


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named(options: Config) -> dict[str, str]:
    return {
        name: text for name, token in options.values.items() if name.endswith("_token") and (text := _content(token))
    }


def _declared_ids(name: str, backend: Any, options: Config, configs: list[Config]) -> list[int]:
    """A special token's ids: the tokenizer's first, as the configs' may be left over from another vocabulary."""
    given = [backend.token_to_id(token)] if (token := _named(options).get(name)) else []
    for config in configs:
        ids = config.values.get(f"{name}_id")
        given += ids if isinstance(ids, list) else [ids]
    return [i for i in given if type(i) is int and 0 <= i < 2**31 and backend.id_to_token(i) is not None]


def _added_token(listed: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(listed["content"], **{flag: listed[flag] for flag in ADDED_FLAGS if flag in listed})


def _add_tokens(backend: Any, options: Config, template: str, configs: list[Config]) -> None:
    """Adds the extra tokens. One that ends a text or frames a turn is made special, even if its file omits that."""
    listed = options.section("added_tokens_decoder").values
    check_added([token["content"] for token in listed.values()])
    backend.add_tokens([_added_token(listed[i]) for i in sorted(listed, key=int)])  # each call indexes them all again
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    extras = options.values.get("extra_special_tokens") or options.values.get("additional_special_tokens") or []
    controls = [*_named(options).values(), *map(_content, extras.values() if isinstance(extras, dict) else extras)]
    ends = map(backend.id_to_token, _declared_ids("eos_token", backend, options, configs))
    controls += [text for text in ends if text in added]
    controls += [text for text in added if re.fullmatch(r"<[|｜].+[|｜]>", text) and text in template]
    for text in filter(None, dict.fromkeys(controls)):
        if text not in added and backend.encode(text, add_special_tokens=False).ids == [backend.token_to_id(text)]:
            continue  # ordinary text, such as "!" for padding, which must go on spelling itself
        token = added.get(text) or tokenizers.AddedToken(text, normalized=False)
        if not token.special:
            token.special = True
            backend.add_special_tokens([token])


def _unspellable(backend: Any) -> Any:
    """Unigram has its special tokens among its pieces, with the best score. With the worst, no text spells one."""
    if not isinstance(backend.model, tokenizers.models.Unigram):
        return backend
    layout = json.loads(backend.to_str())
    special = {token["content"] for token in layout["added_tokens"] if token["special"]}
    layout["model"]["vocab"] = [
        [piece, WORST_SCORE if piece in special else score] for piece, score in layout["model"]["vocab"]
    ]
    return parse_backend(json.dumps(layout))


def _within(vocab: int, backend: Any, title: str, monitor: Monitor) -> Any:
    """The tokenizer without the added tokens that have no embedding row, such as one for padding."""
    if (learned := backend.get_vocab_size(with_added_tokens=False)) > vocab:
        raise UzaleatError(f"the tokenizer of {title} has {learned:,} tokens, and its model only {vocab:,}")
    if not (beyond := [token.content for i, token in sorted(backend.get_added_tokens_decoder().items()) if i >= vocab]):
        return backend
    monitor.warning(f"{title} has tokens that its model has no weights for, so they are left out: {beyond!s:.200}")
    layout: dict[str, Any] = msgspec.json.decode(backend.to_str(), type=dict[str, msgspec.Raw])
    layout["added_tokens"] = [token for token in msgspec.json.decode(layout["added_tokens"]) if token["id"] < vocab]
    return parse_backend(msgspec.json.encode(layout).decode())


def _tokenizer(backend: Any, options: Config, template: str, configs: list[Config], is_encoder: bool) -> Tokenizer:
    starts, ends = (_declared_ids(name, backend, options, configs) for name in ("bos_token", "eos_token"))
    special = {name: backend.id_to_token(ids[0]) for name, ids in [("bos_token", starts), ("eos_token", ends)] if ids}
    special |= {name: token for name, token in _named(options).items() if backend.token_to_id(token) is not None}
    before, after = added_around(backend)
    ends = [*after[-1:], *ends]
    if matches_longest(backend):  # an export lists the blank line too, which ends a reply and no other text
        ends = [i for i in ends if i in backend.get_added_tokens_decoder()]
    start = [*before, *starts, *ends, 0][0]
    mask = backend.token_to_id(special["mask_token"]) if is_encoder and "mask_token" in special else None
    return Tokenizer(backend, template, start, dict.fromkeys(ends), False, [*ends, start][0], mask, special)
