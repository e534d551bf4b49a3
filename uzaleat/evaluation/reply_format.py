"""Takes a reply apart into its reasoning, its answer and its tool calls, as the model's chat template writes those."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from uzaleat.evaluation.tool_calls import TOOLS, CallParser, parser_for
from uzaleat.tokenizer import Dialogue, Message, Tokenizer
from uzaleat.tokenizer.dialogue import ToolCall

THOUGHT, ANSWER = "zqthought", "zqanswer"  # stand for those, to see what a template puts around them


def spelled(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A reply's text with its control tokens, but for the one that ends it."""
    return tokenizer.spell(itertools.takewhile(lambda token: token not in tokenizer.stop_ids, ids)).strip()


def is_reasoning(text: str) -> bool:
    """Whether a reply has opened its reasoning, and not closed it."""
    return text.lstrip().startswith("<think>") and "</think>" not in text


class ReplyFormat:
    """A template is a black box, so this learns the format from how it writes a few replies."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def _written(self, reply: Message) -> str:
        """Empty if the template refuses it."""
        tokenizer, tools = self._tokenizer, TOOLS if reply.tool_calls else ()
        (layout,) = tokenizer.lay_out([Dialogue((Message("user", "a"), reply), tools)])
        spans = [span for spans in layout.sequences for span in spans if span.scored]
        return spelled(tokenizer, tokenizer.encode_spans(spans)[0])

    @cached_property
    def _edges(self) -> tuple[list[str], str]:
        """What may stand just before the answer proper, and what follows it."""
        before, _, after = self._written(Message("assistant", ANSWER)).rpartition(ANSWER)
        closing = self._written(Message("assistant", ANSWER, reasoning=THOUGHT)).partition(THOUGHT)[2]
        openings = ["</think>", closing.rpartition(ANSWER)[0], before]
        return [text.strip() for text in openings if text.strip()], after.strip()

    def final(self, text: str) -> str:
        """What follows any reasoning."""
        openings, closing = self._edges
        for opening in openings:
            text = text.partition(opening)[2] if opening in text else text
        return text.strip().removesuffix(closing).rstrip()

    @cached_property
    def _parser(self) -> CallParser:
        return parser_for(lambda *calls: self.final(self._written(Message("assistant", "", tool_calls=calls))))

    def calls_in(self, final: str) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and those. There are none unless all of them parse."""
        try:
            return self._parser.parse(final)
        except (ValueError, RecursionError):
            return final, []
