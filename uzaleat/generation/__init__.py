"""Continuing text, and holding a conversation."""

from uzaleat.generation.chat import Chat
from uzaleat.generation.completion import Completion

__all__ = ["Chat", "Completion"]
