"""Reads messages and tools, as OpenAI, ShareGPT and Anthropic write them, into a `Dialogue`."""

import json
import math
import re
import unicodedata
from dataclasses import replace
from decimal import Decimal
from typing import Any

from uzaleat.data.readers.json_rows import parse
from uzaleat.data.records import BadRecordError
from uzaleat.data.schema.fields import as_text, filled, first_of, fold, is_blank, listed, parsed
from uzaleat.tokenizer.dialogue import Dialogue, Message, ToolCall
from uzaleat.tokenizer.text import well_formed

SIDE_KEYS = ("system", "system_prompt", "tools", "functions", "history")  # of a row, beside its turns
MEDIA_KEYS = frozenset({"image", "images", "video", "videos", "audio", "audios"})

_SIDES = frozenset(SIDE_KEYS)
_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai function_call tool_call",
    "tool": "tool function observation function_response tool_response ipython",
}
ROLES_BY_NAME = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
_CALLERS = ("function_call", "tool_call")  # the roles whose text is a call, or a list of them
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_TYPES = {
    "text": "text input_text output_text",
    "reasoning": "reasoning reasoning_text thinking redacted_thinking",
    "call": "tool_use tool_call function_call",
    "result": "tool_result",
}
_PARTS = {name: kind for kind, names in _PART_TYPES.items() for name in names.split()}
_SPELLED_TURNS = re.compile(  # in JSON; or in Python, so that such a cell is refused and not learned as text
    r"""(?=\s*+\[?\s*+\{\s*+['"]\w+['"]\s*:).*?['"](role|from)['"]\s*:\s*['"](user|human|assistant|gpt)['"]""",
    re.DOTALL,
)
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_TOOLS = re.compile(r"<tools>\s*+([\[{](?:(?!<tools>).)*?)</tools>", re.DOTALL)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or not {"role", "from"}.isdisjoint(map(fold, value)))


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_turn, value))


def holds_turns(value: Any) -> bool:
    """Whether it is a message or a list of them, or text that spells those, as a table's cell does."""
    return bool(_SPELLED_TURNS.match(value)) if isinstance(value, str) else is_turns(listed(value))


def awaits_answer(turns: Any) -> bool:
    """Whether the last turn is the user's."""
    last = filled(turns[-1]) if is_turns(turns) and isinstance(turns[-1], dict) else {}
    return ROLES_BY_NAME.get(fold(str(first_of(last, "role", "from")))) == "user"


def read_turns(turns: Any, name: str) -> list[Message]:
    if isinstance(turns, str):  # in a CSV cell, the list is JSON text
        turns = parse(turns) if turns.lstrip().startswith(("[", "{")) else turns
    if isinstance(turns, BadRecordError):
        raise BadRecordError(f"{name} is {turns}")
    if not is_turns(turns := [turns] if isinstance(turns, dict) else turns):
        raise BadRecordError(f"{name} is {'missing or empty' if is_blank(turns) else 'not a list of messages'}")
    return [message for turn in turns for message in _messages(turn)]


def with_side_fields(turns: list[Message], fields: dict[str, Any]) -> Dialogue:
    """The turns with what their row has beside them: system text, earlier exchanges, and the tools on offer."""
    if _SIDES.isdisjoint(fields):
        return Dialogue(tuple(turns))
    system = [_text_of(fields[key], key) for key in ("system", "system_prompt") if key in fields]
    before = [Message("system", "\n\n".join(system))] * bool(system) + _history(parsed(fields.get("history", [])))
    if turns[0].role == "system":  # it stays first, and takes in the others
        texts = dict.fromkeys([turns[0].content, *(m.content for m in before if m.role == "system")])
        before, turns = (
            [Message("system", "\n\n".join(filter(None, texts))), *(m for m in before if m.role != "system")],
            turns[1:],
        )
    return Dialogue((*before, *turns), read_tools(first_of(fields, "tools", "functions")))


def without_tool_tags(dialogue: Dialogue) -> Dialogue:
    """Reads the tools, calls and results that Hermes writes in tags. If any cannot be read, all of them stay text."""
    tools, messages = dialogue.tools, list[Message]()
    try:
        for message in dialogue.messages:
            text = message.content
            if message.role == "system" and (found := _TAGGED_TOOLS.search(text)):
                offered = parsed(found[1].strip())
                tools = tools or read_tools(offered.splitlines() if isinstance(offered, str) else offered)
                text = (text[: found.start()] + text[found.end() :]).strip()
                messages += [replace(message, content=text)] * bool(text)
            elif message.role == "assistant" and "<tool_call>" in text and not message.tool_calls:
                text, calls = _tagged(text, "tool_call")
                messages.append(replace(message, content=text, tool_calls=tuple(_call(parsed(x)) for x in calls)))
            elif message.role == "tool" and text.lstrip().startswith("<tool_response>"):
                messages += [replace(message, content=result) for result in _tagged(text, "tool_response")[1]]
            else:
                messages.append(message)
    except BadRecordError:
        return dialogue
    return replace(dialogue, messages=tuple(messages), tools=tools)


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """What stands before the first tag, and what each holds."""
    before, *pieces = map(str.strip, text.split(f"<{tag}>"))
    if not all(piece.endswith(f"</{tag}>") for piece in pieces):
        raise BadRecordError(f"a <{tag}> is not closed, or text follows it")
    return before, [piece.removesuffix(f"</{tag}>").rstrip() for piece in pieces]


def check_no_media(fields: dict[str, Any]) -> None:
    """Without its picture or sound, an answer teaches invention."""
    for key in fields:
        if key in MEDIA_KEYS and parsed(fields[key]):  # in a CSV cell, an empty list is "[]"
            raise BadRecordError(f"it comes with {key}, and only text is read")


def read_tools(tools: Any) -> tuple[dict[str, Any], ...]:
    return tuple(_tool(parsed(tool)) for tool in listed(parsed(tools)))


def _tool(tool: Any) -> dict[str, Any]:
    tool = _plain(tool)
    if isinstance(tool, dict) and "function" not in tool:
        function = {"parameters" if key == "input_schema" else key: x for key, x in tool.items() if key != "type"}
        tool = {"function": function}
    if not isinstance(tool, dict) or not isinstance(tool["function"], dict) or not tool["function"].get("name"):
        raise BadRecordError("tools is not a list of functions, each with a name")
    if isinstance(parameters := tool["function"].get("parameters"), str):
        tool["function"]["parameters"] = _plain(parsed(parameters))
    return tool if "type" in tool else {"type": "function"} | tool


def _history(history: Any) -> list[Message]:
    if is_turns(history):
        return read_turns(history, "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return []
    roles = ("user", "assistant")
    return [Message(role, as_text(x, "history")) for pair in history for role, x in zip(roles, pair, strict=True)]


def _messages(turn: Any) -> list[Message]:
    """What one turn holds: its message, and one more for each result among its parts."""
    if not isinstance(turn, dict):
        raise BadRecordError("a message is not an object")
    fields = filled(turn)
    speaker = as_text(first_of(fields, "role", "from"), "a message's role")
    speaker = (
        speaker if speaker in ROLES_BY_NAME else fold(unicodedata.normalize("NFKC", speaker)).rstrip(".:") or speaker
    )
    if not (role := ROLES_BY_NAME.get(speaker)):
        raise BadRecordError(f"unknown role {str(first_of(fields, 'role', 'from'))[:40]!r}")
    content = first_of(fields, "content", "value", "text")
    if role == "tool":
        return [_result(content, fields)]
    if len(fields) == 2 and isinstance(content, str) and speaker not in _CALLERS:  # by far the most usual
        return [Message(role, well_formed(content))]
    check_no_media(fields)
    parts = _calls_in_text(content) if speaker in _CALLERS else _parts(content)
    results = [_result(part.get("content"), part) for part in parts["result"]]
    text = _joined(parts["text"], "a message's content")
    calls = [*parts["call"], *listed(parsed(first_of(fields, "tool_calls", "function_call")))]
    if role == "assistant" and (text or calls):
        thoughts = parts["reasoning"] or listed(first_of(fields, *_REASONING_KEYS))
        reasoning = _joined(thoughts, "a message's reasoning")
        return [*results, Message(role, text, _weight(fields), reasoning, tuple(map(_call, calls)))]
    if calls:
        raise BadRecordError(f"a message from the {role} calls a tool")
    if not text and not results and role != "system":
        raise BadRecordError(f"a message from the {role} is empty")
    return results + [Message(role, text)] * bool(text or not results)  # an empty system message turns a default off


def _weight(fields: dict[str, Any]) -> int:
    if (weight := first_of(fields, "weight", "loss_weight")) not in (None, 0, 1, "0", "1"):
        raise BadRecordError("a message's weight is neither 0 nor 1")
    return 1 if weight is None else int(weight)


def _parts(content: Any) -> dict[str, list[Any]]:
    """The parts of a message by their kind: the text of text and reasoning, and the fields of calls and results."""
    parts: dict[str, list[Any]] = {kind: [] for kind in _PART_TYPES}
    for part in listed(content):
        fields = filled(part) if isinstance(part, dict) else {"text": part}
        name = str(fields.get("type", "text"))
        if not (kind := _PARTS.get(name, "text" * ("text" in fields))):
            raise BadRecordError(f"a message holds a part of type {name[:40]!r}, not text")
        is_text = kind in ("text", "reasoning")
        parts[kind].append(first_of(fields, "text", "value", "content", *_REASONING_KEYS) if is_text else fields)
    return parts


def _calls_in_text(content: Any) -> dict[str, list[Any]]:
    """The parts of ShareGPT's `function_call` turn, which may open with a thought."""
    thought = found[0] if isinstance(content, str) and (found := _THOUGHT.match(content)) else ""
    return _parts(thought) | {"call": listed(parsed(content[len(thought) :] if thought else content))}


def _joined(texts: list[Any], name: str) -> str:
    return "\n".join(as_text(text, name) for text in texts if not is_blank(text))


def _text_of(content: Any, name: str) -> str:
    return _joined(_parts(content)["text"], name)


def _call(call: Any) -> ToolCall:
    fields = filled(call) if isinstance(call, dict) else {}
    function = filled(inner) if isinstance(inner := fields.get("function"), dict) else fields
    if "name" not in function:
        raise BadRecordError("a tool call is not a JSON object with a name")
    arguments = parsed(first_of(function, "arguments", "input", "parameters", "args"))
    if isinstance(arguments, str) and arguments.lstrip().startswith(("{", "[")):
        raise BadRecordError(f"a tool call's arguments are {parse(arguments)}")
    name = as_text(function["name"], "a tool's name")
    return ToolCall(name, {} if arguments is None else _plain(arguments), _label(fields, "id", "call_id"))


def _result(content: Any, fields: dict[str, Any]) -> Message:
    """A tool may return nothing, text, parts, or any other JSON, which is written out."""
    kinds = {str(part.get("type")) if isinstance(part, dict) else "" for part in listed(content)}
    has_parts = isinstance(content, list) and not kinds.isdisjoint({*_PARTS, *MEDIA_KEYS, "image_url"})
    is_json = isinstance(content, dict | list) and not has_parts
    text = json.dumps(_plain(content), ensure_ascii=False) if is_json else _text_of(content, "a tool's result")
    call = _label(fields, "tool_call_id", "tool_use_id", "call_id")
    return Message("tool", text, tool_call_id=call, name=_label(fields, "name", "tool_name"))


def _label(fields: dict[str, Any], *keys: str) -> str | None:
    return None if (value := first_of(fields, *keys)) is None else as_text(value, keys[0])


def _plain(value: Any) -> Any:
    """A copy in JSON's own types, with well-formed strings."""
    if isinstance(value, dict):
        return {well_formed(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            raise BadRecordError(f"a tool or its call holds {value}, which JSON cannot")
        return float(value)
    if value is None or isinstance(value, int):
        return value
    return well_formed(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
