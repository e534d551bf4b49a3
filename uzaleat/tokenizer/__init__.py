"""Text and dialogues to token ids, and back: BPE, special tokens and chat templates."""

from uzaleat.tokenizer.text import Message as Message
from uzaleat.tokenizer.tokenizer import Tokenizer as Tokenizer
