"""How a record is laid out as one document, which depends on what the tokenizer can write."""

from collections.abc import Iterator

from uzaleat.data.records import Choice, Message, Record, texts_of
from uzaleat.data.store import CHOICE, DIALOGUE, TEXT
from uzaleat.data.tokenizer import PIECE_CHARS, Span, Tokenizer


def lay_out(record: Record, tokenizer: Tokenizer) -> tuple[int, list[Span]]:
    """The document's kind, and its spans."""
    if isinstance(record, Choice):
        if tokenizer.mask_id is not None:
            marker = Span([tokenizer.mask_id], True)
            options = [span for option in record.options for span in (marker, Span(option, False))]
            spans = [Span([tokenizer.start_id], False), Span(record.prompt, False), *options]
            return CHOICE + record.answer, [*spans, Span([tokenizer.end_id], False)]
        record = (Message("user", record.prompt), Message("assistant", record.options[record.answer]))
    if isinstance(record, tuple) and (tokenizer.bare or (tokenizer.chat_template and tokenizer.mask_id is None)):
        spans = tokenizer.chat_spans(record, reply_prompt=False)
        while not spans[-1].scored:  # nothing is learned from what follows the last answer
            spans.pop()
        return DIALOGUE, spans
    start, end = ([], []) if tokenizer.bare else ([tokenizer.start_id], [tokenizer.end_id])
    return TEXT, [Span(start, False), Span("\n\n".join(texts_of(record)), True), Span(end, True)]


def short_spans(spans: list[Span], tokenizer: Tokenizer) -> Iterator[Span]:
    for span in spans:
        if isinstance(span.content, str) and len(span.content) > PIECE_CHARS:
            for number, piece in enumerate(tokenizer.cut(span.content)):
                yield Span(piece, span.scored, None if number else span.role)
        else:
            yield span
