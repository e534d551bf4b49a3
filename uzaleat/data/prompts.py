"""Reads files as prompts to be answered. A record may have an answer, which is left out, or be a prompt alone."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from uzaleat.data.readers.formats import DataFile
from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.reading import FileReport, Reading, Report, _rows_of
from uzaleat.data.records import BadRecordError, Choice, Preference, Record, TextPair, Thumb
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.exports import export_of
from uzaleat.data.schema.fields import filled
from uzaleat.data.schema.matching import Cells, Match, Matcher, Shape, Slot
from uzaleat.data.schema.messages import SIDE_KEYS, holds_turns, read_turns
from uzaleat.data.schema.shapes import DIALOGUE_KEYS, LABELLED_KEYS, STEM, _exchange
from uzaleat.data.schema.survey import Survey, as_row, survey_of
from uzaleat.data.source import Source
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import Dialogue, Message
from uzaleat.tokenizer.text import well_formed


class _Unwritten(Column):
    """Stands for the answer that is yet to come, so that a prompt is read just as in training."""

    def value(self, row: dict[str, Any]) -> str:
        return "?"


def _prompt(cells: Cells, prompt: Column) -> Dialogue:
    return _exchange(cells, prompt, _Unwritten("answer"))


_TURNS = Shape("dialogue", _prompt, (Slot(DIALOGUE_KEYS, holds_turns),), also=SIDE_KEYS)
_ALONE = Shape("prompt", _prompt, (STEM | Slot(LABELLED_KEYS),), has_details=True, also=SIDE_KEYS)


class _PromptSurvey(Survey):
    """Also reads a row that has no answer."""

    def __init__(self, survey: Survey, source: Source) -> None:
        vars(self).update(vars(survey))
        flagged = {role: column for role, column in source.columns().items() if role != "answer"}
        tries = [flagged, {}] if source.keys_are_hints else [flagged]
        self._matchers = [Matcher((_TURNS, _ALONE), columns, self.recogniser.holds) for columns in tries]

    def read(self, value: Any) -> tuple[Match, list[Record]]:
        match, records = self._as_written(value)
        return match, [_awaiting_answer(_dialogue_of(record)) for record in records]

    def _as_written(self, value: Any) -> tuple[Match, list[Record]]:
        fields = filled(row := as_row(value))
        alone = next(filter(None, (matcher.match(row, fields) for matcher in self._matchers)), None)
        if self.usual and not (alone and alone.shape is _TURNS):  # whose last message may be the one to answer
            try:
                match, records = super().read(value)
                if not (alone and isinstance(records[0], str)):
                    return match, records
            except BadRecordError:
                if not alone:
                    raise
        if not alone:
            raise BadRecordError("it has no prompt; name the column with --input-key or --prompt-format")
        return alone, alone.read(row, fields, self.recogniser.holds)


class _PromptReading(Reading):
    def _survey(self, rows: Iterator[Row], file: DataFile, account: FileReport) -> Survey:
        if not (head := list(itertools.islice(rows, 1))):
            raise BadFileError("it holds no records.")
        source, rows = self._source, itertools.chain(head, rows)
        if export_of(head[0][1], source.speaker):
            return super()._survey(rows, file, account)
        if file.format == "text":
            lines = (line for first, text in rows for line in enumerate(text.split("\n"), first))
            rows, source = ((number, line.strip()) for number, line in lines if line.strip()), Source(source.paths)
        reread = functools.partial(_rows_of, file, self._source.encoding)
        return _PromptSurvey(survey_of(rows, reread, source.columns(), source.keys_are_hints), source)


def _awaiting_answer(dialogue: Dialogue) -> Dialogue:
    """Without the answers that end it."""
    messages = list(dialogue.messages)
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if all(message.role == "system" for message in messages):
        raise BadRecordError("it has no message to answer")
    return replace(dialogue, messages=tuple(messages))


def _dialogue_of(record: Record) -> Dialogue:
    match record:
        case Dialogue():
            return record
        case Preference():
            return record.prompt
        case Thumb():
            return record.dialogue
        case str(text) | Choice(prompt=text) | TextPair(first=text, label=None, score=None):
            return Dialogue((Message("user", text),))
    return record.example()


def dialogues_of(prompts: Iterable[Any]) -> Iterator[Dialogue]:
    """From the Python API, where each is a user's message or a list of messages."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise UzaleatError(f"expected a list of prompts, not {prompts!r:.60}; put one prompt in a list")
    for number, prompt in enumerate(prompts, 1):
        try:
            if isinstance(prompt, Mapping):
                raise BadRecordError("it is a lone message; put the messages of each dialogue in a list of their own")
            turns = [Message("user", well_formed(prompt))] if isinstance(prompt, str) else read_turns(prompt, "it")
            dialogue = _awaiting_answer(Dialogue(tuple(turns)))
        except BadRecordError as error:
            raise UzaleatError(f"prompt {number:,}: {error}") from None
        yield dialogue


def read_prompts(source: Source, report: Report) -> Iterator[Dialogue]:
    """Each record up to its last answer, and each line of a plain text file. It fills the report on the way."""
    for record in _PromptReading(source, report):
        with suppress(BadRecordError):  # in an exported chat, where the speaker may be the only one
            yield _awaiting_answer(_dialogue_of(record)).with_system(source.system)
