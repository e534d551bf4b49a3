"""Exports a folder for `ollama create`: a GGUF, and a Modelfile with which Ollama chats as uzaLEAT does."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.interop.exporting import Export
from uzaleat.interop.gguf.file import GgufExporter
from uzaleat.interop.gguf.token_rules import CONTROL, PREFIX, TEMPLATE_KEY
from uzaleat.interop.gguf.vocabulary import merges_in
from uzaleat.interop.ollama.chat_formats import DATE, DATE_END, ChatFormat, Render, as_go, first_difference, format_of
from uzaleat.interop.ollama.go_template import GoTemplate
from uzaleat.interop.ollama.store import PARAMETERS
from uzaleat.interop.pretrained import Pretrained
from uzaleat.monitor import Monitor
from uzaleat.tokenizer import Dialogue, Message, Tokenizer

MODEL_FILE, GEMMA4 = "model.gguf", "gemma4"
RAW = "{{ .Prompt }}"  # without a template of its own, Ollama would guess one
NEUTRAL = {"repetition_penalty": 1.0}  # Ollama's own penalty would turn a model from words that the prompt has
_MARKED_DATES = f"{{% macro strftime_now(form) %}}{DATE}{{{{ form }}}}{DATE_END}{{% endmacro %}}"


class OllamaExporter(GgufExporter):
    title, is_folder = "a folder for Ollama", True

    _modelfile: str

    def vocabulary(self, model: Export, architecture: str) -> dict[str, Any]:
        keys = super().vocabulary(model, architecture)
        self._modelfile = modelfile(model.pretrained, keys, architecture, model.monitor)  # before the long work
        if architecture == GEMMA4:  # Ollama's code for it writes the BOS token, and tokenizes only by merges
            keys[f"{PREFIX}add_bos_token"] = False
            keys[f"{PREFIX}merges"] = merges_in(json.loads(model.tokenizer_json))
        return keys

    def write(self, model: Export, path: Path) -> None:
        super().write(model, path / MODEL_FILE)
        (path / "Modelfile").write_bytes(self._modelfile.encode())
        model.monitor.note("In that folder, `ollama create NAME` gives it to Ollama.")


def modelfile(model: Pretrained, keys: Mapping[str, Any], architecture: str, monitor: Monitor) -> str:
    lines = [f"FROM ./{MODEL_FILE}"]
    if model.has_head and model.tokenizer.mask_id is None:
        template, system = _chat(model, keys, monitor) if model.knows_turns else (RAW, None)
        lines += [f'TEMPLATE """{template}"""', *[f'SYSTEM """{system}"""'] * bool(system)]
        lines += _gemma4_lines(model, system, monitor) if architecture == GEMMA4 else []
        lines += [f'PARAMETER stop """{stop}"""' for stop in _stops(model, keys) if _stays_text(stop)]
        lines += [f"PARAMETER {PARAMETERS[name]} {value}" for name, value in (NEUTRAL | dict(model.sampling)).items()]
    return "\n".join(lines) + "\n"


def _gemma4_lines(model: Pretrained, system: str | None, monitor: Monitor) -> list[str]:
    """Ollama writes Gemma 4's prompts by its own code, and turns reasoning on if its parser knows that."""
    prompt = model.tokenizer.chat_text(Dialogue((Message("user", "a"),))) if model.knows_turns else ""
    if "<|turn>user\na<turn|>\n<|turn>model\n" not in prompt or system != (model.system or None):
        monitor.warning(
            "Ollama ignores the TEMPLATE of any Gemma 4, so this model's prompts will differ from those that it "
            "learned with; run the GGUF in llama.cpp"
        )
    return [] if "<|think|>" in prompt else ["PARSER passthrough"]


def _stays_text(text: str) -> bool:
    """Whether a Modelfile can hold it. That has no escapes, and drops the characters that it cannot print."""
    return '"""' not in f'"{text}"' and all(c in "\t\n\r" or c.isprintable() for c in text)


def _stops(model: Pretrained, keys: Mapping[str, Any]) -> list[str]:
    """Ollama looks for them in the reply's text, so a token that is also ordinary text is left out."""
    tokenizer, kinds = model.tokenizer, keys[f"{PREFIX}token_type"]
    stops = [tokenizer.spell([i]) for i in tokenizer.stop_ids if kinds[i] == CONTROL or i in tokenizer.chat_ids]
    return [*filter(None, [*stops, tokenizer.reply_end if model.knows_turns else ""])]


def _renderer(tokenizer: Tokenizer, added: str, system: str | None) -> Render:
    """`added` is what Ollama puts before each prompt. `system` is for chats that have none."""

    def render(messages: Sequence[Message]) -> str:
        return tokenizer.chat_text(Dialogue(tuple(messages)).with_system(system)).removeprefix(added)

    return render


def _chat(model: Pretrained, keys: Mapping[str, Any], monitor: Monitor) -> tuple[str, str | None]:
    """The template and the system text. A system text that cannot stand by itself goes into the template."""
    tokenizer, system = model.tokenizer, model.system
    if control := next((text for i in tokenizer.control_ids if (text := tokenizer.spell([i])) in (system or "")), None):
        raise UzaleatError(
            f"the model's system text has {control}, which Ollama would take for a control token; use --format gguf, "
            "or train with another --system"
        )
    added = tokenizer.spell([keys[f"{PREFIX}bos_token_id"]]) if keys.get(f"{PREFIX}add_bos_token") else ""
    try:
        for apart in [system, None] if system and _stays_text(system) else [None]:
            template, difference, awkward = _translated(tokenizer, keys.get(TEMPLATE_KEY, ""), added, system, apart)
            if not difference:
                break
        else:
            raise UzaleatError(f"Its prompts would differ: {difference}.")
    except UzaleatError as error:
        raise UzaleatError(
            f"cannot write this model's chat template for Ollama. {error} Use --format gguf, with llama.cpp"
        ) from error
    if awkward:
        monitor.warning(f"the chat template changes the white space within a message, which Ollama will not: {awkward}")
    if "tools" in tokenizer.chat_template:
        monitor.note("Its template for Ollama has no tools. For those, run the GGUF in llama.cpp.")
    return template, apart


def _translated(
    tokenizer: Tokenizer, jinja: str, added: str, system: str | None, apart: str | None
) -> tuple[str, str | None, str | None]:
    """In Go, and how its prompts differ for plain messages, and for awkward ones. `apart` is the Modelfile's SYSTEM."""

    def chat_format(**variables: Any) -> ChatFormat:
        marked = tokenizer.with_template(_MARKED_DATES + jinja, variables)
        return format_of(_renderer(marked, added, None if apart else system))

    chat = chat_format()
    reasons = "</think>" in jinja and "</think>" not in chat.plain.ending
    text = as_go(chat, chat_format(enable_thinking=False) if reasons else None)
    template, ours = GoTemplate(text), _renderer(tokenizer.with_template(jinja, {}), added, system)

    def theirs(messages: Sequence[Message]) -> str:
        return template.prompt(Dialogue(tuple(messages)).with_system(apart).messages)

    return text, first_difference(ours, theirs, None), first_difference(ours, theirs, None, awkward=True)
