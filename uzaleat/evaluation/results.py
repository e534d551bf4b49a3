"""An objective's evaluation, with further fields; and whether two models' losses compare."""

import dataclasses
import functools
from typing import Any, TypeVar

from uzaleat.data import Corpus

Result = TypeVar("Result")


@functools.cache
def _subclass(kind: type, names: tuple[str, ...]) -> type:
    fields = [(name, Any, dataclasses.field(kw_only=True)) for name in names]
    return dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True)


def with_fields(result: Result, **fields: Any) -> Result:
    """Each objective has a frozen dataclass of its own, and this is still one of that class."""
    kind: type = type(result)
    extended: Result = _subclass(kind, tuple(fields))(**vars(result) | fields)
    return extended


def incomparable(first: Corpus, second: Corpus) -> str | None:
    """Why two models' losses on the same data do not compare, if they do not."""
    if bool(first.documents.dialogue_share) != bool(second.documents.dialogue_share):
        return "one model has no chat template, and is scored on the prompts too, so the losses do not compare"
    sample = "\n".join(first.report.first)
    if first.tokenizer.encode(sample) != second.tokenizer.encode(sample):
        return "the tokenizers differ, so loss and perplexity, which are per token, do not compare; bits per byte does"
    if first.documents.scored != second.documents.scored:
        return "the models are scored on different tokens, so loss and perplexity do not compare; bits per byte does"
    return None
