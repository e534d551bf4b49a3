"""An objective's evaluation, with further fields; and whether two models' losses compare."""

import dataclasses
import functools
from typing import Any, TypeVar

from uzaleat.data import Corpus
from uzaleat.data.store import MATCHES

Result = TypeVar("Result")


class _Extended:
    """No module has such a class, so it is pickled as the objective's class and its fields."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _extended, (type(self).__bases__[1], vars(self))


@functools.cache
def _subclass(kind: type, names: tuple[str, ...]) -> type:
    fields = [(name, Any, dataclasses.field(kw_only=True)) for name in names]
    return dataclasses.make_dataclass(kind.__name__, fields, bases=(_Extended, kind), frozen=True)


def _extended(kind: Any, values: dict[str, Any]) -> Any:
    own = {field.name for field in dataclasses.fields(kind)}
    return _subclass(kind, tuple(name for name in values if name not in own))(**values)


def with_fields(result: Result, **fields: Any) -> Result:
    """Each objective has a frozen dataclass of its own, and this is still one of that class."""
    kind = type(result).__bases__[1] if isinstance(result, _Extended) else type(result)
    extended: Result = _extended(kind, vars(result) | fields)
    return extended


def incomparable(first: Corpus, second: Corpus) -> str | None:
    """Why two models' losses on the same data do not compare, if they do not."""
    if first.documents.grouped == second.documents.grouped == MATCHES:  # whose figures are for each pair
        return None
    if (first.tokenizer.mask_id is None) != (second.tokenizer.mask_id is None):
        return "one model is an encoder, which is scored on masked tokens, so no figure of the loss compares"
    if bool(first.documents.dialogue_share) != bool(second.documents.dialogue_share):
        return "one model has no chat template, and is scored on the prompts too, so the losses do not compare"
    sample = "\n".join(first.report.first)
    if first.tokenizer.encode(sample) != second.tokenizer.encode(sample):
        return "the tokenizers differ, so loss and perplexity, which are per token, do not compare; bits per byte does"
    if first.documents.scored != second.documents.scored:
        return "the models are scored on different tokens, so loss and perplexity do not compare; bits per byte does"
    return None
