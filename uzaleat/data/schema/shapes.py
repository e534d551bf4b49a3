"""The table of shapes: for each, the columns that it takes, and the function that reads them into a record."""

import itertools
import math
import operator
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from uzaleat.data.records import BadRecordError, Choice, LabelledText, Preference, Record, TextPair, Thumb
from uzaleat.data.schema.choices import is_options, is_pointer, option_columns, read_answer, read_options
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import as_text, first_of, fold, is_prose, listed, lookup, parsed
from uzaleat.data.schema.markup import TRANSCRIPT, dialogues_in, markup_of, parts_of
from uzaleat.data.schema.matching import Cells, Shape, Slot
from uzaleat.data.schema.messages import SIDE_KEYS, awaits_answer, holds_turns, is_turns, read_turns, with_side_fields
from uzaleat.tokenizer.dialogue import Dialogue, Message

# In each list, the first that a row has is taken.
DIALOGUE_KEYS = ("messages", "conversations", "conversation", "dialogue", "chat")
TEXT_KEYS = ("text", "content")
ASKING_KEYS = ("instruction", "prompt", "question", "query", "input")
PROMPT_KEYS = (*ASKING_KEYS, *TEXT_KEYS, "problem", "message", "context", "src", "source", "user", "human")
REPLY_KEYS = ("output", "completion", "answer", "response")
RESULT_KEYS = (*REPLY_KEYS, "solution", "summary", "target")
ANSWER_KEYS = (*RESULT_KEYS, "label", "reply", "tgt", "assistant", "bot", "model")
DETAIL_KEYS = ("input", "context")  # Alpaca's and Dolly's: they follow the prompt
PASSAGE_KEYS = (*DETAIL_KEYS, "passage", "paragraph", "article", "story", "premise")
STEM_KEYS = (*PROMPT_KEYS, "stem", "question_stem", "ctx", "startphrase", "goal", "sentence", "premise")
KEY_KEYS = ("answerkey", "answer_key", "answer_idx", "answer_index", "correct_answer", "correct_option", "correct")
THUMB_KEYS = ("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "liked", "desirable", "feedback", "rating", "vote")
LABELLED_KEYS = (*TEXT_KEYS, "sentence", "utterance", "review", "comment", "tweet", "message", "query")
LABEL_KEYS = ("label", "gold_label", "category", "class", "intent", "sentiment", "emotion")
FIRST_KEYS = ("sentence1", "sentence_a", "text1", "text_a", "question1", "premise", "anchor", "query")
SECOND_KEYS = (
    *("sentence2", "sentence_b", "text2", "text_b", "question2", "hypothesis"),
    *("positive", "pos", "passage", "document"),
)
NEGATIVE_KEYS = ("negative", "negatives", "neg", *(f"negative_{number}" for number in range(1, 65)))
SCORE_KEYS = ("score", "similarity", "similarity_score", "relatedness_score")
PAIR_LABEL_KEYS = ("label", "gold_label", "is_duplicate")

MAX_CHOICE_CHARS = 1 << 20  # an encoder's batch holds each of its choices whole, before it trims them
MIN_SHARED_WORDS = 3  # for the common start of two answers to pass for their prompt
JUDGED_VALUES = 100

# Up and down. Spreadsheets write true and false in their own language. The others may as well be classes.
_TRUTHS = "true/false wahr/falsch vrai/faux verdadero/falso verdadeiro/falso vero/falso waar/onwaar prawda/fałsz "
_TRUTHS += "истина/ложь sant/falskt 👍/👎 thumbs_up/thumbs_down thumbsup/thumbsdown"
_SURE_THUMBS, _THUMBS = (
    {word: not side for pair in words.split() for side, word in enumerate(pair.split("/"))}
    for words in (_TRUTHS, _TRUTHS + " 1/0 1.0/0.0 +1/-1 yes/no y/n t/f up/down good/bad")
)


def _texts(cells: Cells, column: Column) -> list[Record]:
    if not (parts := parts_of(column.text(cells.row))):
        raise BadRecordError(f"{column} holds only an end token")
    return [part if isinstance(part, str) else _finished(cells, read_turns(part, column.name)) for part in parts]


def _dialogue(cells: Cells, turns: Column) -> Dialogue:
    return _finished(cells, read_turns(turns.value(cells.row), turns.name))


def _exchange(cells: Cells, prompt: Column, answer: Column) -> Dialogue:
    return _finished(cells, _answered(cells, prompt, answer.value(cells.row), answer.name))


def _first_answer(cells: Cells, prompt: Column, answers: Column) -> Dialogue:
    """SQuAD's answers are several wordings of one."""
    first = parsed(answers.value(cells.row))
    for _ in range(2):  # a list of objects, or an object of lists
        first = lookup(first, "text") if isinstance(first, dict) else first
        first = next(iter(listed(first)), None)
    return _finished(cells, _answered(cells, prompt, first, answers.name))


def _answered(cells: Cells, prompt: Column, answer: Any, name: str) -> list[Message]:
    asked = prompt.value(cells.row)
    if holds_turns(asked):
        turns = read_turns(asked, prompt.name)
        answer = parsed(answer) if isinstance(asked, str) and holds_turns(answer) else answer
    else:
        text = _detailed(cells, as_text(asked, prompt.name))
        if markup_of(text) and len(written := dialogues_in(text + as_text(answer, name))) == 1:
            return read_turns(written[0], prompt.name)
        turns = [Message("user", text)]
    if isinstance(answer, str) or not holds_turns(answer):
        return [*turns, Message("assistant", as_text(answer, name))]
    replies = read_turns(answer, name)
    return replies if replies[: len(turns)] == turns else turns + replies  # some repeat the prompt


def _detailed(cells: Cells, prompt: str) -> str:
    for key in cells.details:
        if key in cells.fields:
            prompt += "\n\n" + as_text(cells.fields[key], key)
    return prompt


def _finished(cells: Cells, turns: list[Message]) -> Dialogue:
    if not (turns and turns[-1].is_learned) and not any(turn.is_learned for turn in turns):
        is_weightless = any(turn.role == "assistant" for turn in turns)
        raise BadRecordError(f"the dialogue has no answer {'of weight 1' if is_weightless else 'from the assistant'}")
    return with_side_fields(turns, cells.fields)


def _choice(cells: Cells, prompt: Column, options: Column, answer: Column) -> Choice:
    question = _detailed(cells, prompt.text(cells.row))
    offered = read_options(options.value(cells.row), options.name)
    if len(question) + sum(map(len, offered.texts)) > MAX_CHOICE_CHARS:
        raise BadRecordError(f"a choice is longer than the limit of {MAX_CHOICE_CHARS:,} characters")
    if offered.labels[:1] == ("1",) and cells.holds(_has_zero, answer):  # as choice1 and choice2 with 0 and 1
        offered = offered._replace(labels=())
    return Choice(question, offered.texts, read_answer(answer.value(cells.row), offered, answer.name))


def _preference(cells: Cells, *columns: Column) -> Preference:
    """The prompt is what the two sides share."""
    prompt, sides = columns[0] if len(columns) > 2 else None, columns[-2:]
    chosen, rejected = (_finished(cells, _side(cells, prompt, side, sides)) for side in sides)
    shared = _shared(chosen.messages, rejected.messages)
    answers = chosen.messages[shared:], rejected.messages[shared:]
    if not any(answers):
        raise BadRecordError(f"{sides[0]} and {sides[1]} are the same")
    if not shared or not all(turns and turns[0].role == "assistant" for turns in answers):
        raise BadRecordError(f"{sides[0]} and {sides[1]} do not answer the same prompt")
    if not any(turn.is_learned for turn in answers[0]):
        raise BadRecordError(f"{sides[0]} has no answer of weight 1")
    return Preference(replace(chosen, messages=chosen.messages[:shared]), *answers)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _side(cells: Cells, prompt: Column | None, side: Column, sides: tuple[Column, ...]) -> list[Message]:
    """One side of a preference pair, from the start of its dialogue, which it may hold itself."""
    answer, asked = side.value(cells.row), prompt.value(cells.row) if prompt else None
    if holds_turns(answer):
        turns = read_turns(answer, side.name)
        is_whole = turns[:1] and turns[0].role != "assistant"
        return _answered(cells, prompt, parsed(answer), side.name) if prompt and not is_whole else turns
    answer = as_text(answer, side.name)
    for text in (answer, f"{asked} {answer.lstrip()}") if isinstance(asked, str) else (answer,):
        if len(written := dialogues_in(text, markup_of(text) or TRANSCRIPT)) == 1 and len(written[0]) > 1:
            return read_turns(written[0], side.name)
    return _answered(cells, prompt, answer, side.name) if prompt else _after_shared_start(cells, side, sides)


def _after_shared_start(cells: Cells, side: Column, sides: tuple[Column, ...]) -> list[Message]:
    chosen, rejected = (column.text(cells.row) for column in sides)
    start = chosen[: _shared(chosen, rejected)]
    start = start[: max(start.rfind(" "), start.rfind("\n"), 0)]
    has_prose = sum(map(is_prose, cells.fields.values())) > sum(is_prose(column.value(cells.row)) for column in sides)
    if has_prose or len(start.split()) < MIN_SHARED_WORDS:
        raise BadRecordError("the pair has no prompt; name its column with --input-key")
    answer = as_text(side.text(cells.row)[len(start) :].lstrip(), side.name)
    return [Message("user", start.rstrip()), Message("assistant", answer)]


def _labelled_text(cells: Cells, text: Column, label: Column) -> LabelledText:
    return LabelledText(text.text(cells.row), label.text(cells.row))


def _text_pairs(cells: Cells, first: Column, second: Column, *judgement: Column) -> list[Record]:
    for column in judgement:
        column.text(cells.row)  # which raises if it is blank
    label, score = first_of(cells.fields, *PAIR_LABEL_KEYS), first_of(cells.fields, *SCORE_KEYS)
    others = [as_text(x, key) for key in NEGATIVE_KEYS if key in cells.fields for x in _texts_in(cells.fields[key])]
    rest = tuple(others), None if label is None else as_text(label, "label"), None if score is None else _score(score)
    texts = _texts_in(second.value(cells.row)) or [None]
    return [TextPair(first.text(cells.row), as_text(text, second.name), *rest) for text in texts]


def _texts_in(value: Any) -> list[Any]:
    items = parsed(value)
    return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else listed(value)


def _score(value: Any) -> float:
    text = unicodedata.normalize("NFKC", as_text(value, "score"))
    try:
        if math.isfinite(score := float(text.replace(",", "."))):  # a decimal comma
            return score
    except ValueError:
        pass
    raise BadRecordError(f"the score {str(value)[:40]!r} is not a number")


def _with_thumbs(shape: Shape) -> tuple[Shape, Shape]:
    """A shape of dialogues, after its twin that has a thumb too."""

    def read(cells: Cells, *columns: Column) -> Thumb:
        dialogue, thumb = shape.read(cells, *columns[:-1]), columns[-1].text(cells.row)
        assert isinstance(dialogue, Dialogue)
        if fold(thumb) not in _THUMBS:
            raise BadRecordError(f"{columns[-1]} {thumb[:40]!r} is neither true nor false")
        return Thumb(dialogue, _THUMBS[fold(thumb)])

    slots = [RATED_ANSWER if slot is ANSWER else slot for slot in shape.slots]
    return replace(shape, name="thumbs up or down", read=read, slots=(*slots, THUMB)), shape


def is_truth(value: Any) -> bool:
    return fold(str(value)) in _SURE_THUMBS


def _are_thumbs(values: Iterator[Any]) -> bool:
    """Whether they are true and false; or another pair such as 1 and 0, with both and nothing else."""
    seen = set()
    for number, word in enumerate(fold(str(value)) for value in values):
        if word in _SURE_THUMBS:
            return True
        seen.add(_THUMBS.get(word))
        if None in seen and number >= JUDGED_VALUES:
            break
    return seen == {True, False}


def _are_labels(values: Iterator[Any]) -> bool:
    """Whether they are short, and vary. Labels often come sorted."""
    first = list(itertools.islice(values, JUDGED_VALUES))
    are_short = not any(isinstance(value, dict | list) or is_prose(value) for value in first)
    return are_short and any(value != first[0] for value in itertools.chain(first, values))


def _has_zero(values: Iterator[Any]) -> bool:
    return any(str(value).strip() in ("0", "0.0") for value in values)


def _is_dialogue(value: Any) -> bool:
    return is_turns(value) or (isinstance(value, str) and value.startswith("["))  # in a cell, it is JSON text


def _is_written_dialogue(value: Any) -> bool:
    return isinstance(value, str) and bool(markup_of(value) and dialogues_in(value))


def _is_nested(value: Any) -> bool:
    return isinstance(parsed(value), dict | list)


def _is_plain(value: Any) -> bool:
    return not isinstance(value, dict | list)


TEXT = Slot(TEXT_KEYS, role="text")
PROMPT = Slot(PROMPT_KEYS, role="prompt")
ANSWER = Slot(ANSWER_KEYS, role="answer")
RATED_ANSWER = Slot(tuple(key for key in ANSWER_KEYS if key != "label"), role="answer")
THUMB = Slot(THUMB_KEYS, holds=_are_thumbs)
ASKED = Slot(DIALOGUE_KEYS, lambda turns: awaits_answer(parsed(turns)))  # a dialogue that the user ends
REPLY = Slot((*REPLY_KEYS, "chosen"))
PREFERRED = Slot((*ASKING_KEYS, "problem", "context"), role="prompt")
CHOSEN = Slot(("chosen", "chosen_response", "response_chosen", "preferred"))
REJECTED = Slot(("rejected", "rejected_response", "response_rejected", "dispreferred"))
STEM = Slot(STEM_KEYS)
OPTIONS, OPTION_COLUMNS = Slot(("options", "choices", "endings"), is_options), Slot(option_columns)
RIGHT = Slot(("answer", "label")) | Slot(ANSWER_KEYS, is_pointer)
KEY = Slot((*KEY_KEYS, "gold", "cop"))
POINTER = Slot(("label", *KEY_KEYS), is_pointer)
PLAIN_TEXT, PLAIN_LABEL = Slot((*TEXT_KEYS, "message"), _is_plain), Slot(("label",), _is_plain)
LABEL = Slot(LABEL_KEYS, holds=_are_labels)
FIRST, SECOND = Slot(FIRST_KEYS), Slot(SECOND_KEYS)

_SIDES: dict[str, Any] = {"also": SIDE_KEYS}
_PAIRED: dict[str, Any] = {
    "also": (*NEGATIVE_KEYS, *SCORE_KEYS, *PAIR_LABEL_KEYS),
    "unless": (*RESULT_KEYS, *TEXT_KEYS, "instruction", "prompt"),
}
_MORE_THAN_TEXT = (*ASKING_KEYS, *DETAIL_KEYS, *RESULT_KEYS, *SIDE_KEYS, "problem")

# A row has the first shape whose slots it fills.
SHAPES = (
    Shape("preference pair", _preference, (ASKED, CHOSEN, REJECTED), **_SIDES),
    Shape("preference pair", _preference, (PREFERRED, CHOSEN, REJECTED), DETAIL_KEYS, **_SIDES),
    Shape("preference pair", _preference, (CHOSEN, REJECTED), **_SIDES),
    *_with_thumbs(Shape("prompt and answer", _exchange, (ASKED, REPLY), is_exchange=True, **_SIDES)),
    *_with_thumbs(Shape("dialogue", _dialogue, (Slot(DIALOGUE_KEYS, _is_dialogue),), **_SIDES)),
    *_with_thumbs(Shape("dialogue", _dialogue, (Slot((), is_turns, role="text"),), **_SIDES)),
    Shape("choice", _choice, (STEM, OPTIONS, RIGHT), DETAIL_KEYS),
    Shape("choice", _choice, (STEM, OPTION_COLUMNS, RIGHT), PASSAGE_KEYS),
    Shape("choice", _choice, (STEM, Slot(("answers",), is_options), POINTER), PASSAGE_KEYS),
    Shape("pair of texts", _text_pairs, (FIRST, SECOND, Slot((*PAIR_LABEL_KEYS, *SCORE_KEYS))), **_PAIRED),
    Shape("pair of texts", _text_pairs, (FIRST, SECOND), **_PAIRED),
    Shape("text with a label", _labelled_text, (PLAIN_TEXT, PLAIN_LABEL), unless=_MORE_THAN_TEXT, is_exchange=True),
    *_with_thumbs(Shape("prompt and answer", _exchange, (PROMPT, ANSWER), DETAIL_KEYS, is_exchange=True, **_SIDES)),
    Shape("choice", _choice, (STEM, OPTIONS | OPTION_COLUMNS, KEY), PASSAGE_KEYS),
    Shape("prompt and answer", _first_answer, (PROMPT, Slot(("answers",), _is_nested)), PASSAGE_KEYS, **_SIDES),
    Shape("written-out dialogue", _texts, (replace(TEXT, fits=_is_written_dialogue),), **_SIDES),
    Shape("text with a label", _labelled_text, (Slot(LABELLED_KEYS), LABEL), unless=("role",)),
    Shape("text", _texts, (TEXT,), unless=("role",), allows_media=True),  # a lone message is no text
)
