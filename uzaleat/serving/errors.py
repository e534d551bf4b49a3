"""Errors, in OpenAI's form."""

import re
from typing import Any

from uzaleat.errors import OptionError, TextTooLongError, UzaleatError

MAX_MESSAGE_CHARS = 400  # a message may quote what it refuses
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, _HEADERS.get(status, {})
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message[:MAX_MESSAGE_CHARS], "type": kind, "param": param, "code": code}
        }

    @classmethod
    def of_request(cls, error: UzaleatError) -> "ApiError":
        """The error for a bad request, with the library's flag names replaced by the request's fields."""
        message = re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        named = re.match(r"--|\w+_\w+ ", str(error))
        return cls(400, message, "invalid_value", message.partition(" ")[0] if named else None)

    @classmethod
    def of_failure(cls, error: Exception) -> "ApiError":
        """The error for a failure after the request was accepted."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, OptionError):
            return cls.of_request(error)
        if isinstance(error, TextTooLongError):
            return cls(400, str(error), "context_length_exceeded")
        return cls(500, str(error) if isinstance(error, UzaleatError) else f"{type(error).__name__}: {error}")
