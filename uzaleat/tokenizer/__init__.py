"""Text and dialogues to token ids, and back: BPE, special tokens and chat templates."""

from uzaleat.tokenizer.dialogue import Dialogue as Dialogue
from uzaleat.tokenizer.dialogue import Message as Message
from uzaleat.tokenizer.dialogue import ToolCall as ToolCall
from uzaleat.tokenizer.tokenizer import Tokenizer as Tokenizer
