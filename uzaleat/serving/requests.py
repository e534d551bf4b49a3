"""The bodies of requests. Fields that we do not know are ignored; those that ask for what we cannot do are refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, field_validator

from uzaleat.options import SamplingOptions
from uzaleat.serving import limits
from uzaleat.serving.errors import ApiError
from uzaleat.tokenizer import Message, ToolCall

Prompt = str | list[int]
Count = Annotated[int, Field(ge=0, le=limits.MAX_REPLY_TOKENS)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]


def _invalid(error: ValidationError) -> ApiError:
    """The error for an invalid body. Where a value fails a union, it names the branch that got furthest."""
    found = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
    steps = (step for step in found["loc"] if isinstance(step, int) or (step.isidentifier() and step != "str"))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return ApiError(400, f"{param}: {found['msg']}", "invalid_value", param)


def _listed(value: Any) -> Any:
    """Wraps a single text, or a single list of ids, in a list."""
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not JSON: {error}", "invalid_json") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object", "invalid_json")
        try:
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise _invalid(error) from error


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    rules: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    rules: dict[str, Any] | None = Field(default=None, alias="schema")  # beside json_object, as llama.cpp takes it


class Writing(Body):
    """The fields of a request that generates text. The other samplers are fields too, named as in Python."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=limits.MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")

    _stops = field_validator("stop", mode="before")(_listed)

    def json_schema(self) -> dict[str, Any] | None:
        asked = self.response_format
        if asked.type == "json_schema" and not asked.json_schema:
            raise ApiError(400, "response_format lacks json_schema", "invalid_value", "response_format.json_schema")
        if asked.type == "text":
            return None
        return asked.json_schema.rules if asked.json_schema else asked.rules or {"type": "object"}

    def check_supported(self) -> None:
        others = self.model_extra or {}
        unable = ["logprobs", "top_logprobs", "suffix", "audio"]
        unable += ["tools", "functions"] * ("none" not in (others.get("tool_choice"), others.get("function_call")))
        if asked := [name for name in unable if others.get(name)]:
            raise ApiError(400, f"{asked[0]} is not supported; leave it out", "unsupported_parameter", asked[0])

    def sampling(self, choice: int) -> SamplingOptions:
        """The sampling options for one of the `n` choices. JSON output gets no stop string, which would cut it."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in vars(SamplingOptions())}
        if given.get("top_p") == 0:
            given |= {"top_p": None, "temperature": 0}
        if given.get("top_k") == -1:  # other servers' way of switching it off
            given["top_k"] = 0
        given["max_tokens"] = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        given["seed"] = None if self.seed is None else (self.seed + choice) % 2**63
        given["stop"] = [stop for stop in self.stop if stop and self.response_format.type == "text"]
        return SamplingOptions.of(given)


class Part(BaseModel):
    type: Literal["text"]
    text: str


class Function(BaseModel):
    name: str
    arguments: Json[Any] | dict[str, Any] | str = Field(union_mode="left_to_right")


class Call(BaseModel):
    id: str | None = None
    function: Function


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = []
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _in_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content

    @property
    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        calls = tuple(ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls or ())
        text, name = "\n".join(part.text for part in self.content), self.name if role == "tool" else None
        return Message(role, text, 1, self.reasoning_content or "", calls, self.tool_call_id, name)


class ChatBody(Writing):
    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES)


class CompletionBody(Writing):
    prompt: list[Prompt] = Field([""], min_length=1, max_length=limits.MAX_CHOICES)
    echo: bool = False

    _prompts = field_validator("prompt", mode="before")(_listed)


class EmbeddingBody(Body):
    input: list[Prompt] = Field(min_length=1, max_length=limits.MAX_EMBEDDED_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None  # which OpenAI does not have

    _inputs = field_validator("input", mode="before")(_listed)
