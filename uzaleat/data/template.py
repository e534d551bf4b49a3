"""Chat templates, rendered with placeholders: no message's text ever passes through one."""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from uzaleat.data import template_process
from uzaleat.data.records import well_formed
from uzaleat.errors import UzaleatError

MOST_TEMPLATE_CHARS = 2**17
MOST_FRAME_CHARS, MOST_CHARS_PER_MESSAGE = 2**16, 2**8  # that it writes: the first, and the second for each message

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MASK = "<|mask|>"

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")


def render_frame(
    template: str,
    roles: tuple[str, ...],
    reply_prompt: bool,
    special_tokens: Mapping[str, str] | None = None,
    margin: str = "",
) -> list[str]:
    """The template's own text before, between and after the messages: one string more than there are roles.

    Each message has `margin` at both ends, and what the template leaves of that stays in the frame.
    """
    messages = [{"role": role, "content": f"{margin}\ue000{index}\ue001{margin}"} for index, role in enumerate(roles)]
    variables = {**(special_tokens or {}), "messages": messages, "add_generation_prompt": reply_prompt}
    if template.replace("｜", "|") == CHATML:  # our own, whose control tokens may have been renamed
        text = template_process.render(template, variables)
    else:
        text = _confined.render(template, variables, MOST_FRAME_CHARS + MOST_CHARS_PER_MESSAGE * len(roles))
    parts = _PLACEHOLDER.split(text)
    if parts[1::2] != [str(index) for index in range(len(roles))]:
        raise UzaleatError("The model's chat template does not show each message once and in order.")
    return parts[::2]


def _failed(reason: str) -> UzaleatError:
    return UzaleatError(f"The model's chat template failed: {reason}")


class _Confined:
    """The process that renders other people's templates. It starts when it is needed, and ends with this one."""

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._end)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def _end(self) -> int | None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
        return process.returncode if process else None

    def render(self, template: str, variables: Mapping[str, object], most_chars: int) -> str:
        if len(template) > MOST_TEMPLATE_CHARS:
            raise _failed(f"it has {len(template):,} characters, and the limit is {MOST_TEMPLATE_CHARS:,}")
        request = [template, variables, most_chars]
        with self._lock:
            try:
                answer = json.loads(self._exchange(json.dumps(request).encode() + b"\n"))
            except (OSError, ValueError) as error:
                if (status := self._end()) == -signal.SIGPROF:
                    raise _failed(f"it ran past its limit of {template_process.MOST_SECONDS} seconds") from None
                raise _failed(f"its process {f'ended with status {status}' if status else 'did not start'}") from error
            except BaseException:  # such as Ctrl-C, after which this answer would be taken for the next
                self._end()
                raise
        if "error" in answer:
            raise _failed(answer["error"])
        return well_formed(answer["text"])

    def _exchange(self, request: bytes) -> bytes:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", template_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"LC_ALL": "C"},  # a locale's files can be mapped, and count as memory
            start_new_session=True,  # Ctrl-C is not meant for it
        )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        line: bytes = self._process.stdout.readline()
        return line


_confined = _Confined()
