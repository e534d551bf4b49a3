"""The table of shapes: for each, the columns that it takes, and the function that reads them into a record."""

import itertools
import math
import operator
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from uzaleat.data.records import BadRecordError, Choice, LabelledText, Preference, Record, TextPair, Thumb
from uzaleat.data.schema.choices import is_options, is_pointer, numbered, option_columns, read_answer, read_options
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import as_text, first_of, fold, is_long, is_prose, listed, lookup, parsed
from uzaleat.data.schema.markup import SCRIPT, TRANSCRIPT, dialogues_in, markup_of, parts_of
from uzaleat.data.schema.matching import DETAIL_KEYS, JUDGED_VALUES, Cells, Shape, Slot
from uzaleat.data.schema.messages import (
    SIDE_KEYS,
    awaits_answer,
    holds_turns,
    is_turns,
    read_turns,
    with_side_fields,
    without_tool_tags,
)
from uzaleat.tokenizer.dialogue import Dialogue, Message

# In each list, the first that a row has is taken.
DIALOGUE_KEYS = ("messages", "conversations", "conversation", "dialogue", "chat")
TEXT_KEYS = ("text", "content")
ASKING_KEYS = ("instruction", "prompt", "question", "query", "input")
PROMPT_KEYS = (*ASKING_KEYS, *TEXT_KEYS, "problem", "message", "context", "src", "source", "user", "human")
REPLY_KEYS = ("output", "completion", "answer", "response")
RESULT_KEYS = (*REPLY_KEYS, "solution", "summary", "target")
ANSWER_KEYS = (*RESULT_KEYS, "label", "reply", "tgt", "assistant", "bot", "model")
STEM_KEYS = (*PROMPT_KEYS, "stem", "question_stem", "ctx", "startphrase", "goal", "sentence", "premise")
OPTION_KEYS = ("options", "choices", "endings", "answer_choices", "answer_options", "alternatives")
_KEY_NAMES = ("answer key", "answer idx", "answer index", "correct answer", "correct option", "right answer")
KEY_KEYS = (*(name.replace(" ", space) for name in _KEY_NAMES for space in ("", "_", " ")), "correct")
THUMB_KEYS = (
    *("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "liked", "desirable", "feedback", "rating", "vote"),
    *("good", "is_good", "helpful"),
)
REJECTED_KEYS = ("rejected", "rejected_response", "response_rejected", "dispreferred")
GRADE_KEYS = ("rating", "stars")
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
NO_LABELS = ("-1", "-1.0", "-")  # as GLUE and SNLI mark a row that has none
NO_ANSWER = "No Answer Present."  # MS MARCO's

# Up and down. Spreadsheets write true and false in their own language. The others may as well be classes.
_TRUTHS = "true/false wahr/falsch vrai/faux verdadero/falso verdadeiro/falso vero/falso waar/onwaar prawda/fałsz "
_TRUTHS += "истина/ложь sant/falskt 👍/👎 thumbsup/thumbsdown thumbup/thumbdown thumbs-up/thumbs-down"
_VERDICTS = _TRUTHS + " up/down good/bad like/dislike liked/disliked upvote/downvote"
_SURE_THUMBS, _PLAIN_THUMBS, _THUMBS = (
    {word: not side for pair in words.split() for side, word in enumerate(pair.split("/"))}
    for words in (_TRUTHS, _VERDICTS, _VERDICTS + " 1/0 1.0/0.0 +1/-1 yes/no y/n t/f")
)
_NO_PART_OF_A_THUMB = dict.fromkeys(map(ord, " _\ufe0f🏻🏼🏽🏾🏿"))


def _texts(cells: Cells, column: Column) -> list[Record]:
    if not (parts := parts_of(column.text(cells.row))):
        raise BadRecordError(f"{column} holds only an end token")
    return [part if isinstance(part, str) else _finished(cells, read_turns(part, column.name)) for part in parts]


def _dialogue(cells: Cells, turns: Column) -> Dialogue:
    value = parsed(turns.value(cells.row))
    if isinstance(value, str) and SCRIPT.opening.match(value) and isinstance(system := cells.fields.get("system"), str):
        cells = cells._replace(fields=cells.fields | {"system": system.removeprefix("SYSTEM:").lstrip()})
    return _finished(cells, read_turns(_plain_turns(value) or value, turns.name))


def _plain_turns(value: Any) -> list[dict[str, str]]:
    """The turns of a transcript with USER: and ASSISTANT:, or of a list of texts that the user begins."""
    if isinstance(value, str):
        return [turn for part in dialogues_in(value, SCRIPT) for turn in part]  # an end token may follow each answer
    if not isinstance(value, list) or not all(isinstance(text, str) for text in value):
        return []
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(value)]


def _exchange(cells: Cells, prompt: Column, answer: Column) -> Dialogue:
    if answer.name == "label":
        _check_label(cells, answer)
    return _finished(cells, _answered(cells, prompt, answer.value(cells.row), answer.name))


def _first_answer(cells: Cells, prompt: Column, answers: Column) -> Dialogue:
    """SQuAD's answers are several wordings of one, and xLAM's are tool calls."""
    first = parsed(answers.value(cells.row))
    if first and all(isinstance(call, dict) and call.keys() >= {"name", "arguments"} for call in listed(first)):
        return _finished(cells, _answered(cells, prompt, {"role": "assistant", "tool_calls": first}, answers.name))
    for _ in range(2):  # a list of objects, or an object of lists
        if isinstance(first, dict) and (first := lookup(first, "text")) is None:
            raise BadRecordError(f"{answers} has no part called text; name the part to learn with --output-key")
        first = next(iter(listed(first)), None if first is None else "")
    if first == NO_ANSWER:
        raise BadRecordError(f"{answers} is only the placeholder {NO_ANSWER!r}")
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
            for part in listed(cells.fields[key]):
                if isinstance(part, dict | list):
                    raise BadRecordError(
                        f"{key} is nested, and not text; build the prompt from its parts with --prompt-format, "
                        "or leave it out by naming the prompt with --input-key"
                    )
                prompt += "\n\n" + as_text(part, key)
    return prompt


def _finished(cells: Cells, turns: list[Message]) -> Dialogue:
    if not (turns and turns[-1].is_learned) and not any(turn.is_learned for turn in turns):
        is_weightless = any(turn.role == "assistant" for turn in turns)
        raise BadRecordError(f"the dialogue has no answer {'of weight 1' if is_weightless else 'from the assistant'}")
    dialogue = with_side_fields(turns, cells.fields)
    has_tools = dialogue.tools or (len(turns) > 2 and "tool" in [turn.role for turn in turns])
    return without_tool_tags(dialogue) if has_tools else dialogue


def _choice(cells: Cells, prompt: Column, options: Column, answer: Column) -> Choice:
    question = _detailed(cells, prompt.text(cells.row))
    offered = read_options(options.value(cells.row), options.name)
    if len(question) + sum(map(len, offered.texts)) > MAX_CHOICE_CHARS:
        raise BadRecordError(f"a choice is longer than the limit of {MAX_CHOICE_CHARS:,} characters")
    offered = numbered(offered, options, answer, cells.row, cells.holds)
    return Choice(question, offered.texts, read_answer(answer.value(cells.row), offered, answer.name))


def _preference(cells: Cells, *columns: Column) -> Preference:
    """The prompt is what the two sides share."""
    prompt, sides = columns[0] if len(columns) > 2 else None, columns[-2:]
    chosen, rejected = (_finished(cells, _side(cells, prompt, side, sides)) for side in sides)
    shared = _shared(chosen.messages, rejected.messages)
    answers = chosen.messages[shared:], rejected.messages[shared:]
    if _trimmed(answers[0]) == _trimmed(answers[1]):
        raise BadRecordError(f"{sides[0]} and {sides[1]} are the same")
    if not shared or not all(turns and turns[0].role == "assistant" for turns in answers):
        raise BadRecordError(f"{sides[0]} and {sides[1]} do not answer the same prompt")
    if not any(turn.is_learned for turn in answers[0]):
        raise BadRecordError(f"{sides[0]} has no answer of weight 1")
    return Preference(replace(chosen, messages=chosen.messages[:shared]), *answers)


def _trimmed(turns: Sequence[Message]) -> list[Message]:
    return [replace(turn, content=turn.content.strip()) for turn in turns]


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


def _check_label(cells: Cells, label: Column) -> None:
    if (text := str(label.value(cells.row)).strip()) in NO_LABELS and cells.holds(_has_placeholders, label):
        raise BadRecordError(f"{label} is {text}, which marks a row that has none")


def _has_placeholders(labels: Iterator[Any]) -> bool:
    """Whether -1 and - are no classes. They are in -1, 0 and 1, in + and -, and on a scale that goes below -1."""
    has_others = has_more = False
    for label in (str(label).strip().removesuffix(".0") for label in labels):
        if label not in NO_LABELS:
            if label.startswith(("-", "+")):
                return False
            has_others, has_more = True, has_more or label not in ("0", "1")
    return has_more or not has_others


def _labelled_text(cells: Cells, text: Column, label: Column) -> LabelledText:
    _check_label(cells, label)
    return LabelledText(text.text(cells.row), label.text(cells.row))


def _text_pairs(cells: Cells, first: Column, second: Column, *judgement: Column) -> list[Record]:
    for column in judgement:
        column.text(cells.row)  # which raises if it is blank
        if column.name in PAIR_LABEL_KEYS:
            _check_label(cells, column)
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

    def read(cells: Cells, *columns: Column) -> Thumb | Dialogue:
        dialogue, thumb = shape.read(cells, *columns[:-1]), columns[-1]
        assert isinstance(dialogue, Dialogue)
        if not _is_down(thumb.value(cells.row)) and not cells.holds(_are_thumbs, thumb):
            return dialogue  # the column marks only what is bad
        if (is_up := _THUMBS.get(_thumb_word(text := thumb.text(cells.row)))) is None:
            raise BadRecordError(f"{thumb} {text[:40]!r} is neither true nor false")
        return Thumb(dialogue, is_up)

    slots = [RATED_ANSWER if slot is ANSWER else slot for slot in shape.slots]
    return replace(shape, name="thumbs up or down", read=read, slots=(*slots, THUMB)), shape


def _thumb_word(value: Any) -> str:
    return fold(str(value)).translate(_NO_PART_OF_A_THUMB)


def is_truth(value: Any) -> bool:
    return _thumb_word(value) in _SURE_THUMBS


def _is_down(value: Any) -> bool:
    """Whether it marks its row as bad, whatever the rest of its column holds."""
    return _PLAIN_THUMBS.get(_thumb_word(value)) is False


def _are_thumbs(values: Iterator[Any]) -> bool:
    """Whether some are true; or they are another pair such as 1 and 0, with both and nothing else."""
    seen = set()
    for number, word in enumerate(map(_thumb_word, values)):
        if _SURE_THUMBS.get(word):
            return True
        seen.add(_THUMBS.get(word))
        if None in seen and number >= JUDGED_VALUES:
            break
    return seen == {True, False}


def _are_labels(values: Iterator[Any]) -> bool:
    """Whether they are short, and vary. Labels often come sorted."""
    first = list(itertools.islice(values, JUDGED_VALUES))
    are_short = not any(isinstance(value, dict | list) or is_long(value) for value in first)
    return are_short and any(value != first[0] for value in itertools.chain(first, values))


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
THUMB = Slot(THUMB_KEYS, _is_down) | Slot(THUMB_KEYS, holds=_are_thumbs)
ASKED = Slot(DIALOGUE_KEYS, lambda turns: awaits_answer(parsed(turns)))  # a dialogue that the user ends
REPLY = Slot((*REPLY_KEYS, "chosen"))
PREFERRED = Slot((*ASKING_KEYS, "problem", "context"), role="prompt")
CHOSEN = Slot(("chosen", "chosen_response", "response_chosen", "preferred"))
REJECTED = Slot(REJECTED_KEYS)
STEM = Slot(STEM_KEYS, role="prompt")
OPTIONS, OPTION_COLUMNS = Slot(OPTION_KEYS, is_options), Slot(option_columns)
RIGHT = Slot(("answer", "label")) | Slot(ANSWER_KEYS, is_pointer)
KEY = Slot((*KEY_KEYS, "gold", "cop"))
POINTER = Slot(("label", *KEY_KEYS), is_pointer)
PLAIN_TEXT, PLAIN_LABEL = Slot((*TEXT_KEYS, "message"), _is_plain), Slot(("label",), _is_plain)
LABEL = Slot(LABEL_KEYS, holds=_are_labels)
FIRST, SECOND = Slot(FIRST_KEYS), Slot(SECOND_KEYS)
HEADINGS = Slot(("questions", "question", "q"), _is_plain), Slot(("answers", "a"), _is_plain)  # of a spreadsheet
PLAIN_TURNS = Slot(DIALOGUE_KEYS, lambda turns: len(_plain_turns(turns)) > 1)

_SIDES: dict[str, Any] = {"also": SIDE_KEYS}
_PROMPTED: dict[str, Any] = _SIDES | {"has_details": True}
_PAIRED: dict[str, Any] = {
    "also": (*NEGATIVE_KEYS, *SCORE_KEYS, *PAIR_LABEL_KEYS),
    "unless": (*RESULT_KEYS, *TEXT_KEYS, "instruction", "prompt"),
}
_MORE_THAN_TEXT = (*ASKING_KEYS, *DETAIL_KEYS, *RESULT_KEYS, *SIDE_KEYS, "problem")

# A row has the first shape whose slots it fills.
SHAPES = (
    Shape("preference pair", _preference, (ASKED, CHOSEN, REJECTED), **_SIDES),
    Shape("preference pair", _preference, (PREFERRED, CHOSEN, REJECTED), **_PROMPTED),
    Shape("preference pair", _preference, (CHOSEN, REJECTED), **_SIDES),
    *_with_thumbs(Shape("prompt and answer", _exchange, (ASKED, REPLY), is_exchange=True, **_SIDES)),
    *_with_thumbs(Shape("dialogue", _dialogue, (Slot(DIALOGUE_KEYS, _is_dialogue),), **_SIDES)),
    *_with_thumbs(Shape("dialogue", _dialogue, (Slot((), is_turns, role="text"),), **_SIDES)),
    Shape("choice", _choice, (STEM, OPTIONS | OPTION_COLUMNS, RIGHT), has_details=True),
    Shape("choice", _choice, (STEM, Slot(("answers",), is_options), POINTER), has_details=True),
    # Options that cannot be read are refused: without them, a bare letter would be learned.
    Shape("choice", _choice, (STEM, Slot(OPTION_KEYS), Slot(ANSWER_KEYS, is_pointer))),
    Shape("pair of texts", _text_pairs, (FIRST, SECOND, Slot((*PAIR_LABEL_KEYS, *SCORE_KEYS))), **_PAIRED),
    Shape("pair of texts", _text_pairs, (FIRST, SECOND), **_PAIRED),
    Shape("text with a label", _labelled_text, (PLAIN_TEXT, PLAIN_LABEL), unless=_MORE_THAN_TEXT, is_exchange=True),
    *_with_thumbs(Shape("prompt and answer", _exchange, (PROMPT, ANSWER), is_exchange=True, **_PROMPTED)),
    Shape("choice", _choice, (STEM, OPTIONS | OPTION_COLUMNS, KEY), has_details=True),
    Shape("prompt and answer", _first_answer, (PROMPT, Slot(("answers",), _is_nested)), **_PROMPTED),
    *_with_thumbs(Shape("prompt and answer", _exchange, HEADINGS, unless=("b",), is_exchange=True, **_PROMPTED)),
    Shape("written-out dialogue", _texts, (replace(TEXT, fits=_is_written_dialogue),), **_SIDES),
    Shape("text with a label", _labelled_text, (Slot(LABELLED_KEYS), LABEL), unless=("role",)),
    Shape("text", _texts, (TEXT,), unless=("role",), allows_media=True),  # a lone message is no text
    *_with_thumbs(Shape("dialogue", _dialogue, (PLAIN_TURNS,), unless=RESULT_KEYS, **_SIDES)),
)
