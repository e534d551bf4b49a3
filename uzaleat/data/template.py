"""Chat templates, rendered with placeholders: no message's text ever passes through one."""

import functools
import re
from typing import TYPE_CHECKING

from uzaleat.errors import UzaleatError

if TYPE_CHECKING:
    from jinja2 import Template

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")


def render_frame(template: str, roles: tuple[str, ...], reply_prompt: bool) -> list[str]:
    """The template's own text before, between and after the messages: one string more than there are roles."""
    messages = [{"role": role, "content": f"\ue000{index}\ue001"} for index, role in enumerate(roles)]
    try:
        text = _compiled(template).render(messages=messages, add_generation_prompt=reply_prompt)
    except Exception as error:  # a template is a stranger's program, and may fail in any way
        raise UzaleatError(f"The model's chat template failed: {error}") from error
    parts = _PLACEHOLDER.split(text)
    if parts[1::2] != [str(index) for index in range(len(roles))]:
        raise UzaleatError("The model's chat template does not show each message once and in order.")
    return parts[::2]


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
