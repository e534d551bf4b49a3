"""Continuing text, and holding a conversation."""

from uzaleat.generation.chat import Chat as Chat
from uzaleat.generation.completion import Completion as Completion
