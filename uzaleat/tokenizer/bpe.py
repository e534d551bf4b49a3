"""Trains a byte-level BPE tokenizer on a bounded sample of text."""

import json

import tokenizers

from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.byte_level import byte_characters
from uzaleat.tokenizer.chatml import CONTROL_TOKENS
from uzaleat.tokenizer.tokenizer import Tokenizer

MIN_VOCAB = 256 + len(CONTROL_TOKENS)
MAX_VOCAB = 1 << 20
DEFAULT_VOCAB = 4096


def check_vocab(vocab: int) -> None:
    if not MIN_VOCAB <= vocab <= MAX_VOCAB:
        raise UzaleatError(
            f"--vocab {vocab} is out of range: give at least {MIN_VOCAB}, "
            f"for the 256 bytes and {len(CONTROL_TOKENS)} control tokens, and at most {MAX_VOCAB:,}."
        )


def sample_bytes(vocab: int) -> int:
    """About 1 kB for each token to be learned, from 2 to 8 MB."""
    return min(max(vocab << 10, 2 << 20), 8 << 20)


def trim_sample(sample: list[str], most_word_bytes: int) -> int:
    """Cuts the sample to the pieces whose distinct words fit. Returns their bytes, or more if some were dropped."""
    seen: set[str] = set()
    word_bytes = fitting = 0
    for piece in sample:
        new = set(piece.split()) - seen
        word_bytes += len("".join(new).encode())
        if word_bytes > most_word_bytes:
            break
        seen |= new
        fitting += 1
    del sample[fitting:]
    return word_bytes


def train_tokenizer(sample: list[str], vocab: int) -> Tokenizer:
    """Ids 0 to 255 are the bytes, then come the control tokens, then the merges. Little text gives fewer merges."""
    alphabet = byte_characters()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab - len(CONTROL_TOKENS), min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sample, trainer)

    stored = json.loads(backend.to_str())
    learned = stored["model"]["vocab"]  # the trainer numbers the bytes in an order of its own
    merged = sorted(learned, key=learned.get)[len(alphabet) :]
    stored["model"]["vocab"] = {token: index for index, token in enumerate([*alphabet, *CONTROL_TOKENS, *merged])}
    return Tokenizer.from_json(json.dumps(stored))
