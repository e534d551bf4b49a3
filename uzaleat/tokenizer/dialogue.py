"""Dialogues as structure: messages with their reasoning and tool calls, and the tools on offer."""

from dataclasses import dataclass, replace
from typing import Any

from uzaleat.tokenizer.text import well_formed

ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # a JSON value, which is an object unless the data had something else
    id: str | None = None

    def to_json(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {"id": self.id} | call if self.id else call


@dataclass(frozen=True)
class Message:
    role: str  # one of ROLES
    content: str
    weight: int = 1  # or 0, for an answer that is read but not learned
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # of a tool's result: the call that it answers
    name: str | None = None  # and the tool that gave it

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" and bool(self.weight)

    def to_json(self) -> dict[str, Any]:
        """As transformers takes it, with only the fields that hold something."""
        extras = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        fields = {"role": self.role, "content": self.content} | {key: x for key, x in extras.items() if x}
        return fields if self.weight else fields | {"weight": 0}


@dataclass(frozen=True)
class Dialogue:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # each as OpenAI has it: {"type": "function", "function": {"name": ...}}

    def to_json(self) -> dict[str, Any]:
        messages = {"messages": [message.to_json() for message in self.messages]}
        return messages | {"tools": list(self.tools)} if self.tools else messages

    def with_system(self, system: str | None) -> "Dialogue":
        """One that has system text of its own keeps that."""
        if not system or any(message.role == "system" and message.content for message in self.messages):
            return self
        others = (message for message in self.messages if message.role != "system")
        return replace(self, messages=(Message("system", well_formed(system)), *others))


def exchange(prompt: str, answer: str) -> Dialogue:
    return Dialogue((Message("user", prompt), Message("assistant", answer)))
