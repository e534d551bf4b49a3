"""Gives a GGUF from Ollama's store what its manifest adds: the chat format, system text and sampling defaults."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import replace

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf.tokenizers import with_framed_template
from uzaleat.interop.hf.generation_config import usable_sampling
from uzaleat.interop.ollama.chat_formats import DATE, DATE_END, Render, as_jinja, first_difference, format_of
from uzaleat.interop.ollama.go_template import GoTemplate, GoTemplateError
from uzaleat.interop.ollama.store import PARAMETERS, OllamaModel
from uzaleat.interop.pretrained import Pretrained
from uzaleat.monitor import Monitor
from uzaleat.options import MAX_SYSTEM_CHARS
from uzaleat.tokenizer import Dialogue, Message, Tokenizer


def with_manifest(model: Pretrained, found: OllamaModel, monitor: Monitor) -> Pretrained:
    if found.adapters:
        raise UzaleatError(
            f"{found.title} has an ADAPTER, without which it is another model; name its base, {found.path}, and add "
            f"--adapter {found.adapters[0]}"
        )
    tokenizer = tokenizer_with_manifest(model.tokenizer, found, monitor)
    given = {name: found.parameters.get(parameter) for name, parameter in PARAMETERS.items()}
    sampling = {**model.sampling, **usable_sampling(given, found.title, monitor)}
    if found.has_messages:
        monitor.warning(f"the messages with which {found.title} begins each chat are left out")
    knows_turns = model.knows_turns or tokenizer is not model.tokenizer
    return replace(model, tokenizer=tokenizer, sampling=sampling, system=found.system, knows_turns=knows_turns)


def tokenizer_with_manifest(tokenizer: Tokenizer, found: OllamaModel, monitor: Monitor) -> Tokenizer:
    """The GGUF's own template comes first, since the model was trained with it, and it knows tools and reasoning.

    Where Ollama's cannot be translated, the template is one that refuses, so that no chat is learned in another format.
    """
    if len(found.system or "") > MAX_SYSTEM_CHARS:
        raise UzaleatError(f"the system text of {found.title} is over the limit of {MAX_SYSTEM_CHARS:,} characters")
    if tokenizer.mask_id is not None:
        return tokenizer
    try:
        render = _renderer(found)
        if not render:
            return tokenizer
        if not tokenizer.chat_template:
            tokenizer = _translated(tokenizer, render, found)
            monitor.note(f"The GGUF of {found.title} has no chat template, so it takes Ollama's, less any tools.")
        elif difference := first_difference(_own_renderer(tokenizer, found), render, found.system):
            monitor.warning(
                f"{found.title} chats by its GGUF's template, and Ollama's differs: {difference}. "
                "Run the result with the Modelfile that `export --format ollama` writes"
            )
    except (UzaleatError, GoTemplateError) as error:
        if not tokenizer.chat_template:
            why = f"the GGUF has no template, and Ollama's cannot be used ({error!s:.90}); give --template"
            monitor.warning(f"{found.title} will not chat: {why}")
            return tokenizer.refusing_chats(why)
    if texts := [stop for stop in found.stops if stop not in {tokenizer.spell([i]) for i in tokenizer.added_ids}]:
        monitor.note(f"Ollama also ends its replies at {json.dumps(texts):.200}; --stop does that here.")
    return tokenizer


def _renderer(found: OllamaModel) -> Render | None:
    """None if Ollama passes the user's text on as it is."""
    if found.renderer:
        raise UzaleatError(f"it is Ollama's own code, {found.renderer:.40}")
    template = GoTemplate(found.template or "{{ .Prompt }}")
    return None if template.prompt([Message("user", "a")]).strip() == "a" else template.prompt


def _own_renderer(tokenizer: Tokenizer, found: OllamaModel) -> Render:
    """Without the BOS token, which Ollama adds by itself. With a SYSTEM, it never makes a prompt that has none."""

    def render(messages: Sequence[Message]) -> str:
        if found.system and messages[0].role != "system":
            raise UzaleatError("it has a system text")
        return tokenizer.chat_text(Dialogue(tuple(messages))).removeprefix(tokenizer.spell(tokenizer.prompt_edges[0]))

    return render


def _translated(tokenizer: Tokenizer, render: Render, found: OllamaModel) -> Tokenizer:
    """An answer ends at the first stop token that follows it in a prompt. Where none does, it ends with EOS."""
    today = datetime.date.today().isoformat()
    chat = format_of(lambda messages: render(messages).replace(today, f"{DATE}%Y-%m-%d{DATE_END}"))
    controls = {tokenizer.spell([i]): i for i in tokenizer.control_ids}
    stops = [text for text, i in controls.items() if i in tokenizer.stop_ids]
    after, opening = chat.plain.last_asking, chat.plain.opening
    # Ollama's stop strings also name the tokens that open a turn, which do not count.
    stops += [text for text in controls.keys() & found.stops if after.startswith(text) and text not in opening]
    ends = [after.index(text) + len(text) for text in stops if text in after]
    closing = after[: min(ends)] if ends else tokenizer.spell(tokenizer.stop_ids[:1])
    translated = with_framed_template(tokenizer, as_jinja(chat, closing))
    own, added = _own_renderer(translated, found), tokenizer.spell(tokenizer.prompt_edges[0])
    if difference := first_difference(own, lambda messages: render(messages).removeprefix(added), found.system):
        raise UzaleatError(f"its prompts would differ: {difference}")
    return translated
