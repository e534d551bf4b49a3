"""Exports a tokenizer to GGUF. llama.cpp reads no tokenizer.json, but has the known ways to split text built in."""

import json
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf import token_rules as rules
from uzaleat.interop.gguf.encoder_vocabulary import Keys, Layout, charsmap_keys, unigram_keys, wordpiece_tokens
from uzaleat.interop.gguf.token_rules import BYTE, CONTROL, NORMAL, PREFIX, SPACE, UNKNOWN, UNUSED, USER_DEFINED
from uzaleat.interop.pretrained import Pretrained, end_ids, token_roles
from uzaleat.monitor import Monitor
from uzaleat.tokenizer import Dialogue, Message
from uzaleat.tokenizer.byte_level import byte_characters, misread_tokens
from uzaleat.tokenizer.template_options import with_values
from uzaleat.tokenizer.tokenizer_json import matches_longest, parse_backend, steps_of

ORDINARY_TEXT = "The caf\u00e9, 1."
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


def add_vocabulary(writer: Any, keys: Keys) -> None:
    adders = {bool: "bool", int: "uint32", str: "string", list: "array", bytes: "array"}
    for key, value in keys.items():
        getattr(writer, f"add_{adders[type(value)]}")(key, value)


def vocabulary_keys(model: Pretrained, monitor: Monitor) -> Keys:
    """All that a GGUF says of the model's tokenizer."""
    text = model.tokenizer.to_dict()["tokenizer"]
    backend, layout = parse_backend(text), json.loads(text)
    if model.tokenizer.origin:
        keys, spacing, name = _original_keys(model, backend, layout)
    else:
        keys, spacing, name = _derived_keys(model, backend, layout, monitor)
    framing = _framing(model, backend, spacing, monitor)
    if keys["model"] == "llama":
        keys["add_space_prefix"] = framing.space
        if spacing == "first" and framing.space and USER_DEFINED in keys["token_type"]:
            monitor.warning("llama.cpp puts a space after each added token in a prompt, and this tokenizer does not")
    _add_roles(keys, model, backend, framing, monitor)
    others = {"general.name": name, rules.TEMPLATE_KEY: framing.template}
    return {PREFIX + key: value for key, value in keys.items()} | {key: text for key, text in others.items() if text}


def merges_in(layout: Layout) -> list[str]:
    merges = layout["model"].get("merges", [])
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges] or [rules.NO_MERGE]


def _original_keys(model: Pretrained, backend: Any, layout: Layout) -> tuple[Keys, str, str]:
    """As in the GGUF that it came from, with any tokens that it has gained. Also its spacing, and general.name."""
    size = model.sizes.vocab
    try:
        origin = msgspec.convert(model.tokenizer.origin, rules.Origin, str_keys=True)
        kinds, scores = (rules.unpacked(*one, size).tolist() for one in [(origin.kinds, "u1"), (origin.scores, "<f4")])
        keys: Keys = {**origin.keys}
        written = rules.SPELLINGS.get(keys["model"], rules.Spelling()).written
    except (ValueError, KeyError, zlib.error) as error:
        raise UzaleatError(f"The stored tokenizer is damaged ({error!r:.200}).") from error
    added = {token["id"]: CONTROL if token["special"] else USER_DEFINED for token in layout["added_tokens"]}
    kinds += [UNUSED] * (size - len(kinds))
    keys["tokens"] = tokens = [origin.tokens.get(i, rules.padding_token(i)) for i in range(size)]
    for i, token in enumerate(map(backend.id_to_token, range(model.tokenizer.vocab_size))):
        if i >= origin.size:
            tokens[i], kinds[i] = token, added[i]
        elif i not in origin.tokens:
            tokens[i] = token if i in added else written(token)
    keys["token_type"] = kinds
    if scores:
        keys["scores"] = scores + [0.0] * (size - len(scores))
    if keys["model"] in ("gpt2", "gemma4"):
        keys["merges"] = merges_in(layout)
    keys |= charsmap_keys(layout)
    return keys, "always" if keys["model"] == "llama" and keys.get("add_space_prefix") else "never", origin.name


def _derived_keys(model: Pretrained, backend: Any, layout: Layout, monitor: Monitor) -> tuple[Keys, str, str]:
    """From its tokenizer.json. Also its spacing, which is a prepend_scheme, and general.name."""
    splitter, normalizer = layout["pre_tokenizer"] or {"type": "none"}, backend.normalizer
    marks = steps_of(layout, "normalizer")
    if marks in ([rules.MARKING_SPACES], [rules.PREPENDING_SPACE, rules.MARKING_SPACES]) and splitter.get(
        "pattern", splitter
    ) in ({"String": " "}, {"type": "none"}):
        scheme = "always" if marks[1:] else "never"
        splitter, normalizer = {"type": "Metaspace", "split": False, "prepend_scheme": scheme}, None
    steps = tuple(map(_step_name, splitter.get("pretokenizers", [splitter])))
    bpe, spacing = layout["model"], "never"
    joined = ["".join(one.split(" ") if isinstance(one, str) else one) for one in bpe.get("merges", [])]
    is_bpe = bpe["type"] == "BPE" and not (bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"])
    tokens = [backend.id_to_token(i) for i in range(model.tokenizer.vocab_size)]
    kinds = [UNUSED if token is None else NORMAL for token in tokens]
    added = {token["id"]: CONTROL if token["special"] else USER_DEFINED for token in layout["added_tokens"]}

    keys: Keys
    if matches_longest(backend):
        keys, written = {"model": "rwkv"}, rules.SPELLINGS["rwkv"].written
        tokens = [written(token) if token and i not in added else token for i, token in enumerate(tokens)]
    elif is_bpe and (names := [name for name, known in rules.SPLITTERS.items() if known.steps == steps]):
        name = min(names, key=lambda name: rules.SPLITTERS[name].ignores_merges != bpe["ignore_merges"])
        keys = {"model": "gpt2", "pre": name, "merges": merges_in(layout)}
        added |= dict.fromkeys(_spelled_in_bytes(backend, joined), NORMAL)
    elif is_bpe and bpe["byte_fallback"] and steps == ("Metaspace",) and not splitter["split"]:
        spacing, ranks = splitter["prepend_scheme"], {token: at for at, token in [*enumerate(joined)][::-1]}
        keys = {"model": "llama", "scores": [-float(ranks.get(token, len(joined))) for token in tokens]}
        kinds = [BYTE if rules.BYTE_TOKEN.fullmatch(t or "") else k for t, k in zip(tokens, kinds, strict=True)]
        # It spells an added token as it is, and so would write Gemma's runs of spaces as their marks.
        added |= {
            i: NORMAL for i, kind in added.items() if kind == USER_DEFINED and tokens[i] in ranks and SPACE in tokens[i]
        }
    elif bpe["type"] == "WordPiece":
        tokens, normalizer = wordpiece_tokens(layout, tokens, edges := model.tokenizer.prompt_edges, monitor), None
        keys = {"model": "bert", rules.ROLES["sep_token"]: edges[1][0]}
    elif bpe["type"] == "Unigram":
        keys, normalizer = unigram_keys(layout, len(tokens), monitor), None
    else:
        raise _refusal("split text as this model's tokenizer does")
    if normalizer and normalizer.normalize_str(ORDINARY_TEXT) != ORDINARY_TEXT:
        raise _refusal("change text as this tokenizer's normalizer does")
    if normalizer:
        monitor.warning(
            f"llama.cpp lacks this tokenizer's normalizer, {type(normalizer).__name__}. Most text gets our ids; "
            "normalize other text, such as one with loose accents, before you send it"
        )

    keys["token_type"] = kinds = [added.get(i, kind) for i, kind in enumerate(kinds)]
    if (unknown := backend.token_to_id(bpe["unk_token"]) if bpe.get("unk_token") else bpe.get("unk_id")) is not None:
        kinds[unknown], keys[rules.ROLES["unk_token"]] = UNKNOWN, unknown
    keys["tokens"] = [rules.padding_token(i) if token is None else token for i, token in enumerate(tokens)]
    # By that name llama.cpp knows to drop the white space after a control token.
    strips = any(token["rstrip"] for token in layout["added_tokens"]) and {*tokens} >= rules.PHI3_UNSTRIPPED | {"</s>"}
    return keys, spacing, "phi3" * strips


def _refusal(what: str) -> UzaleatError:
    return UzaleatError(f"llama.cpp cannot {what}; use --format hf, or train with no --tokenizer")


def _spelled_in_bytes(backend: Any, joined: list[str]) -> list[int]:
    """The added tokens, such as Ġword, that are written as learned ones are. llama.cpp takes others for plain text."""
    learned = {*byte_characters(), *joined}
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


def _add_roles(keys: Keys, model: Pretrained, backend: Any, framing: Framing, monitor: Monitor) -> None:
    """Adds the special tokens' ids that it lacks. llama.cpp puts around a prompt only its BOS and its first EOS."""
    tokenizer, roles = model.tokenizer, token_roles(model, backend)
    if tokenizer.origin and not (model.knows_turns and framing.template):  # all is as its GGUF had it
        return
    keys |= {"add_bos_token": bool(framing.before), "add_eos_token": bool(framing.after)}
    if framing.before or not tokenizer.origin:
        keys["bos_token_id"] = framing.before[0] if framing.before else roles.get("bos_token", tokenizer.start_id)
    if "pad_token" in roles:
        keys[rules.ROLES["pad_token"]] = roles["pad_token"]
    ends = list(dict.fromkeys([*framing.after, *end_ids(model, backend)])) or [tokenizer.end_id]
    if tokenizer.origin:
        known = rules.llama_cpp_ends(keys, backend.token_to_id)
        ends = [i for i in ends if i not in known and tokenizer.stop_ids]
    free = [key for key in rules.END_KEYS if key not in keys]
    keys |= zip(free, ends, strict=False)
    known = rules.llama_cpp_ends(keys, backend.token_to_id)
    if left := [backend.id_to_token(i) for i in ends if i not in known]:
        monitor.warning(f"GGUF holds {len(rules.END_KEYS)} end tokens, so llama.cpp may not stop at {', '.join(left)}")
