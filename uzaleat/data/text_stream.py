"""Text from tokens that arrive one by one."""

from collections.abc import Callable


class TextStream:
    """Decodes token by token. The pieces join to what `decode` gives for all the tokens at once."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._shown: list[int] = []  # the tokens of the last piece: some decoders space a token by what precedes it
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith("\ufffd"):  # perhaps the first bytes of a character
            return ""
        self._shown, self._held = self._held, []
        return text

    def finish(self) -> str:
        text = self._held_text()
        self._shown, self._held = [], []
        return text

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
