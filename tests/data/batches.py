"""The batches of each objective, without a model."""

from uzaleat.data.batches.epochs import Epochs, one_pass
from uzaleat.objectives.choice import ChoiceBatching
from uzaleat.objectives.masked_token import MaskedTokenBatching
from uzaleat.objectives.next_token import NextTokenBatching


def training_batches(documents, context, rows, seed, shuffle_buffer=10_000, position=None, pack=True):
    return Epochs(NextTokenBatching(documents, context, pack), rows, seed, shuffle_buffer, position)


def masked_batches(documents, tokenizer, share, context, rows, seed, shuffle_buffer=10_000, position=None):
    return Epochs(MaskedTokenBatching(documents, tokenizer, share, context), rows, seed, shuffle_buffer, position)


def choice_batches(documents, tokenizer, context, rows, seed, shuffle_buffer=10_000, position=None):
    return Epochs(ChoiceBatching(documents, tokenizer, context), rows, seed, shuffle_buffer, position)


def evaluation_batches(documents, context, rows):
    return one_pass(NextTokenBatching(documents, context, pack=True), rows)


def masked_evaluation_batches(documents, tokenizer, share, context, rows):
    return one_pass(MaskedTokenBatching(documents, tokenizer, share, context), rows)


def choice_evaluation_batches(documents, tokenizer, context, rows):
    return one_pass(ChoiceBatching(documents, tokenizer, context), rows)
