"""A tokenizer in GGUF. llama.cpp reads no tokenizer.json, but has the known ways to split text built in."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf.encoder_vocabulary import add_unigram, add_wordpiece
from uzaleat.interop.pretrained import Pretrained, end_ids, token_roles
from uzaleat.monitor import Monitor
from uzaleat.tokenizer import Dialogue, Message
from uzaleat.tokenizer.byte_level import byte_characters, misread_tokens
from uzaleat.tokenizer.template_options import with_values
from uzaleat.tokenizer.tokenizer_json import WORD_PATTERNS, matches_longest, parse_backend

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ORDINARY_TEXT = "The caf\u00e9, 1."

SPLITTERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    **{(pattern, "bytes"): name for name, pattern in WORD_PATTERNS.items()},
}
MARKING_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}  # Gemma's normalizer
PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
LLAMA_CPP_VARIABLES = {"enable_thinking": True, "date_string": "today"}


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex"))  # the known patterns match all text, so those two are alike
    return str(step["type"])


class Framing(NamedTuple):
    """What llama.cpp puts around a prompt. It has one rule for raw text and for chats."""

    before: list[int]
    after: list[int]
    space: bool  # SentencePiece's: at the start, and after each added token
    template: str


def add_vocabulary(writer: Any, model: Pretrained, monitor: Monitor) -> None:
    tokenizer = model.tokenizer
    text = tokenizer.to_dict()["tokenizer"]
    backend, layout = parse_backend(text), json.loads(text)
    splitter, normalizer = layout["pre_tokenizer"] or {"type": "none"}, backend.normalizer
    if layout["normalizer"] == MARKING_SPACES and splitter.get("pattern", splitter) in (
        {"String": " "},
        {"type": "none"},
    ):
        splitter, normalizer = {"type": "Metaspace", "split": False, "prepend_scheme": "never"}, None
    steps = tuple(map(_step_name, splitter.get("pretokenizers", [splitter])))
    bpe = layout["model"]
    is_bpe = bpe["type"] == "BPE" and not (bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"])
    tokens = [backend.id_to_token(i) for i in range(tokenizer.vocab_size)]
    kinds = [UNUSED if token is None else NORMAL for token in tokens]
    added = {token["id"]: CONTROL if token["special"] else USER_DEFINED for token in layout["added_tokens"]}

    if matches_longest(backend):
        framing = _framing(model, backend, "never", monitor)
        writer.add_tokenizer_model("rwkv")
        as_bytes = {ord(character): byte for byte, character in enumerate(byte_characters())}
        tokens = [  # with Python's escapes
            repr(token.translate(as_bytes).encode("latin-1"))[2:-1] if token and i not in added else token
            for i, token in enumerate(tokens)
        ]
    elif is_bpe and steps in SPLITTERS:
        framing = _framing(model, backend, "never", monitor)
        writer.add_tokenizer_model("gpt2")
        is_dbrx = SPLITTERS[steps] == "llama-bpe" and not bpe["ignore_merges"]  # which is all that they differ in
        writer.add_tokenizer_pre("dbrx" if is_dbrx else SPLITTERS[steps])
        # llama.cpp needs a merge, even if it joins what no text is spelled with.
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]] or ["\u2400 \u2400"])
        added |= dict.fromkeys(_spelled_in_bytes(backend, bpe["merges"]), NORMAL)
    elif is_bpe and bpe["byte_fallback"] and steps == ("Metaspace",) and not splitter["split"]:
        framing = _framing(model, backend, splitter["prepend_scheme"], monitor)
        writer.add_tokenizer_model("llama")
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])
        writer.add_add_space_prefix(framing.space)
        kinds = [BYTE if re.fullmatch("<0x[0-9A-F]{2}>", t or "") else k for t, k in zip(tokens, kinds, strict=True)]
        # It spells an added token as it is, and so would write Gemma's runs of spaces as their marks.
        added |= {
            i: NORMAL for i, kind in added.items() if kind == USER_DEFINED and tokens[i] in ranks and "▁" in tokens[i]
        }
        if splitter["prepend_scheme"] == "first" and framing.space and USER_DEFINED in added.values():
            monitor.warning("llama.cpp puts a space after each added token in a prompt, and this tokenizer does not")
    elif bpe["type"] == "WordPiece":
        framing, normalizer = _framing(model, backend, "never", monitor), None
        tokens = add_wordpiece(writer, layout, tokens, tokenizer.prompt_edges, monitor)
    elif bpe["type"] == "Unigram":
        framing, normalizer = _framing(model, backend, "never", monitor), None
        add_unigram(writer, layout, tokens, monitor)
    else:
        raise _refusal("split text as this model's tokenizer does")
    if normalizer and normalizer.normalize_str(ORDINARY_TEXT) != ORDINARY_TEXT:
        raise _refusal("change text as this tokenizer's normalizer does")
    if normalizer:
        monitor.warning(
            f"llama.cpp lacks this tokenizer's normalizer, {type(normalizer).__name__}. Most text gets our ids; "
            "normalize other text, such as one with loose accents, before you send it"
        )

    if any(token["rstrip"] for token in layout["added_tokens"]) and set(tokens) >= PHI3_TOKENS:
        writer.add_name("phi3")  # by which llama.cpp knows to drop the white space after a control token

    kinds = [added.get(i, kind) for i, kind in enumerate(kinds)]
    if (unknown := backend.token_to_id(bpe["unk_token"]) if bpe.get("unk_token") else bpe.get("unk_id")) is not None:
        kinds[unknown] = UNKNOWN
        writer.add_unk_token_id(unknown)
    writer.add_token_list([f"[PAD{i}]" if token is None else token for i, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    _add_roles(writer, model, backend, framing, monitor)


def _refusal(what: str) -> UzaleatError:
    return UzaleatError(f"llama.cpp cannot {what}; use --format hf, or train with no --tokenizer")


def _spelled_in_bytes(backend: Any, merges: list[list[str]]) -> list[int]:
    """The added tokens, such as Ġword, that are written as learned ones are. llama.cpp takes others for plain text."""
    learned = {*byte_characters(), *map("".join, merges)}
    misread, added = misread_tokens(backend), backend.get_added_tokens_decoder()
    if both := [added[i].content for i in misread if added[i].content in learned]:
        raise _refusal(f"tell the added token {both[0]!r} from the piece of another character that has the same id")
    return [
        i for i, token in added.items() if not (token.special or i in misread) and backend.decode([i]) != token.content
    ]


def _framing(model: Pretrained, backend: Any, spacing: str, monitor: Monitor) -> Framing:
    """Chooses BOS, EOS and spacing (the prepend_scheme) to match our ids: of a chat if it chats, else of raw text."""
    tokenizer, added = model.tokenizer, backend.get_added_tokens_decoder()
    template = _pinned_template(model)
    for token in added.values():  # llama.cpp's Jinja knows no \u escape
        template = template.replace(
            json.dumps(token.content)[1:-1], json.dumps(token.content, ensure_ascii=False)[1:-1]
        )
    raw = Framing(*tokenizer.prompt_edges, spacing != "never", template)
    if not (opening := _chat_opening(model)):
        if len(raw.before) > 1 or len(raw.after) > 1:
            raise _refusal("put more than one token before or after a prompt, as this tokenizer does")
        if raw.after and tokenizer.mask_id is None and model.has_head:
            monitor.warning("this tokenizer ends each prompt with a token; llama-server can, but not llama-completion")
        return raw

    if spacing == "first" and opening[0] not in added:
        template = "{{ ' ' }}" + template
    chat = Framing(opening if raw.before[:1] == opening else [], [], spacing == "always", template)
    before = "".join(map(backend.id_to_token, raw.before[len(chat.before) :])) + " " * (raw.space and not chat.space)
    if before or raw.after:
        prompt = before + "PROMPT" + "".join(map(backend.id_to_token, raw.after))
        monitor.note(f"llama.cpp frames all prompts as this model's chats need. Give it a raw one as {prompt!r}.")
    return chat


def _pinned_template(model: Pretrained) -> str:
    """llama.cpp passes some variables by itself. Ours are fixed, and its own are unset if they change a prompt."""
    tokenizer, unset = model.tokenizer, ""
    template, ours, asking = tokenizer.chat_template, tokenizer.template_variables, Dialogue((Message("user", "a"),))
    for name, value in LLAMA_CPP_VARIABLES.items():
        with suppress(UzaleatError):  # its template does not work
            given = name in template and tokenizer.with_template(template, {name: value} | ours)
            if given and given.chat_prompt(asking) != tokenizer.chat_prompt(asking):
                unset += f"{{% set {name} = left_undefined %}}\n"
    return unset + with_values(template, ours, as_defaults=False)


def _chat_opening(model: Pretrained) -> list[int]:
    """The first id of a chat; none if the model does not chat."""
    if model.knows_turns and model.has_head:
        with suppress(UzaleatError):  # its template does not work
            return model.tokenizer.chat_prompt(Dialogue((Message("user", "a"),))).ids[:1]
    return []


def _add_roles(writer: Any, model: Pretrained, backend: Any, framing: Framing, monitor: Monitor) -> None:
    """Writes the special tokens' ids. llama.cpp adds to a prompt only its BOS token and its first EOS token."""
    tokenizer, roles = model.tokenizer, token_roles(model, backend)
    writer.add_bos_token_id(framing.before[0] if framing.before else roles.get("bos_token", tokenizer.start_id))
    writer.add_add_bos_token(bool(framing.before))
    writer.add_add_eos_token(bool(framing.after))
    if "pad_token" in roles:
        writer.add_pad_token_id(roles["pad_token"])
    ends = list(dict.fromkeys([*framing.after, *end_ids(model, backend)]))
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(adders, ends or [tokenizer.end_id], strict=False):
        add(end)
    if left := [backend.id_to_token(i) for i in ends[len(adders) :]]:
        monitor.warning(f"GGUF holds {len(adders)} end tokens, so llama.cpp may not stop at {', '.join(left)}")
    if framing.template:
        writer.add_chat_template(framing.template)
