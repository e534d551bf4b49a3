"""Replies in OpenAI's forms: whole, or as a stream of events."""

import base64
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from uzaleat.generation.jobs import Job
from uzaleat.generation.sequence import SequenceState
from uzaleat.serving.errors import ApiError
from uzaleat.serving.requests import Writing
from uzaleat.serving.served import Embedding

Json = dict[str, Any]
Pieces = AsyncIterator[tuple[int, str | None]]  # a choice's number, and its next text or None at its end


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _finish_reason(sequence: SequenceState) -> str:
    """OpenAI's finish_reason. A plugin that writes fewer tokens than it may counts as having stopped."""
    return "stop" if sequence.stopped or len(sequence.token_ids) < sequence.max_tokens else "length"


class TextReply:
    """A reply of /v1/completions. Each choice begins with its entry in `openings`."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, body: Writing, jobs: Sequence[Job[SequenceState]], openings: Sequence[str]) -> None:
        self._body, self._jobs, self._openings = body, jobs, openings
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str | None, opens: bool = False) -> Json:
        return {"text": text or ""}

    def _choice(self, index: int, content: Json, ends: bool) -> Json:
        reason = _finish_reason(self._jobs[index].work) if ends else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        """The token counts. A prompt counts once, however many choices it has."""
        firsts = self._jobs[:: self._body.n]
        read = sum(len(job.work.readings[0]) - len(job.work.token_ids) for job in firsts)
        written = sum(len(job.work.token_ids) for job in self._jobs)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(job.reused_tokens for job in firsts)},
        }

    def whole(self) -> Json:
        texts = (opening + job.work.text for opening, job in zip(self._openings, self._jobs, strict=True))
        choices = [self._choice(index, self._whole_text(text), True) for index, text in enumerate(texts)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, pieces: Pieces) -> AsyncIterator[str]:
        counts = self._body.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if counts else {})
        for index, opening in enumerate(self._openings):
            yield _event({**head, "choices": [self._choice(index, self._piece(opening, opens=True), False)]})
        try:
            async for index, text in pieces:
                yield _event({**head, "choices": [self._choice(index, self._piece(text), text is None)]})
        except ApiError as refusal:  # the status has gone out already
            yield _event(refusal.body)
            return
        if counts:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"


class ChatReply(TextReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str | None, opens: bool = False) -> Json:
        return {"delta": ({"role": "assistant"} if opens else {}) | ({} if text is None else {"content": text})}


def embedding_reply(model: str, embedding: Embedding, in_base64: bool) -> Json:
    vectors = (
        base64.b64encode(vector.astype("<f4").tobytes()).decode() if in_base64 else vector.tolist()
        for vector in embedding.vectors
    )
    tokens = sum(map(len, embedding.texts))
    return {
        "object": "list",
        "model": model,
        "data": [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
