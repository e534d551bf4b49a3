"""ChatML, the chat format of the models that we train from nothing: as a Jinja template, and the same in Python."""

import json
from collections.abc import Iterator

from uzaleat.tokenizer.dialogue import Dialogue, Message

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

CHATML = r"""{% set offer = '<tools>\n' + tools | tojson + '\n</tools>' if tools else '' %}
{% if offer and not (messages[0]['role'] == 'system' and messages[0]['content']) %}
{{ '<|im_start|>system\n' + offer + '<|im_end|>\n' -}}
{% endif %}
{% for message in messages if message['content'] or message['role'] != 'system' %}
{{ '<|im_start|>' + message['role'] + '\n' -}}
{% if message['reasoning_content'] %}
{{ '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' -}}
{% endif %}
{{ message['content'] or '' -}}
{% if offer and loop.first and message['role'] == 'system' and messages[0]['content'] %}
{{ '\n\n' + offer -}}
{% endif %}
{% for call in message['tool_calls'] or [] %}
{{ '\n' if message['content'] or not loop.first else '' -}}
{{ '<tool_call>\n{"name": ' + call['function']['name'] | tojson -}}
{{ ', "arguments": ' + call['function']['arguments'] | tojson + '}\n</tool_call>' -}}
{% endfor %}
{{ '<|im_end|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}
{{ '<|im_start|>assistant\n' -}}
{% endif %}"""


def _tagged(tag: str, value: object) -> str:
    return f"<{tag}>\n{json.dumps(value, ensure_ascii=False)}\n</{tag}>"


def _text(message: Message) -> str:
    calls = (_tagged("tool_call", {"name": call.name, "arguments": call.arguments}) for call in message.tool_calls)
    text = "\n".join(filter(None, [message.content, *calls])) if message.tool_calls else message.content
    return f"<think>\n{message.reasoning}\n</think>\n\n{text}" if message.reasoning else text


def turns(dialogue: Dialogue) -> Iterator[tuple[str, str, bool]]:
    """The role and the whole text of each turn, and whether it is learned."""
    messages = [message for message in dialogue.messages if message.content or message.role != "system"]
    if dialogue.tools:
        system = [m.content for m in dialogue.messages[:1] if m.role == "system" and m.content]
        yield "system", "\n\n".join([*system, _tagged("tools", dialogue.tools)]), False
        messages = messages[len(system) :]
    for message in messages:
        yield message.role, _text(message), message.is_learned
