"""Changes to the logits before each draw: a JSON schema, which llguidance enforces, and a bias for some tokens."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from uzaleat.errors import OptionError
from uzaleat.plugins.hookspecs import Reals
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.tokenizer_json import with_usual_rules

# Free white space would let a model write nothing else for ever. These separators are the ones that it has seen most.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}  # a schema's own `x-guidance` could loosen these
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Bias:
    def __init__(self, by_token: Mapping[int, float], vocab: int) -> None:
        if outside := [token for token in by_token if not 0 <= token < vocab]:
            raise OptionError(f"logit_bias names the token {outside[0]}, and the model's are 0 to {vocab - 1:,}")
        self._tokens, self._amounts = list(by_token), np.array(list(by_token.values()), np.float32)

    def adjusted(self, logits: Reals) -> Reals:
        logits = logits.copy()
        logits[self._tokens] += self._amounts
        return logits

    def ends_with(self, token: int) -> bool:
        return False


class Schema:
    """For one text."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._allowed()

    def _allowed(self) -> Any:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"response_format has a schema that cannot be enforced: {self._matcher.get_error()}")

    def adjusted(self, logits: Reals) -> Reals:
        return np.where(self._allowed()[: len(logits)], logits, -np.inf)

    def ends_with(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()


class Schemas:
    """For one tokenizer, whose tokens are indexed when the first schema comes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        tokenizer = self._tokenizer
        ends = [*tokenizer.stop_ids] or [tokenizer.end_id]  # a bare one has only a newline
        try:
            return llguidance.LLTokenizer(
                with_usual_rules(tokenizer.to_dict()["tokenizer"]), tokenizer.vocab_size, ends
            )
        except BaseException as error:  # a very long token makes it panic, which is no Exception
            raise OptionError(f"response_format does not work with this model's tokenizer: {error}") from error

    def start(self, schema: Mapping[str, Any]) -> Schema:
        options: Any = _LAYOUT | _STRICT
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), overrides=options)
        except ValueError as error:
            raise OptionError(f"response_format has a schema that cannot be read: {error}") from error
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        return Schema(matcher)
