"""The error for a file in which no shape was found: the cause, and flags that would learn something sensible."""

import itertools
import re
import shlex
import string
from collections import Counter
from typing import Any

from uzaleat.data.records import BadRecordError
from uzaleat.data.schema.choices import is_pointer
from uzaleat.data.schema.columns import Format
from uzaleat.data.schema.fields import fold, is_prose, lookup
from uzaleat.data.schema.matching import DETAIL_KEYS, PASSAGE_KEYS, QUESTION_KEYS, Matcher
from uzaleat.data.schema.shapes import ANSWER_KEYS, PROMPT_KEYS, REJECTED_KEYS, SHAPES
from uzaleat.data.schema.survey import MAX_LISTED, Survey

ASKING_NAMES = ("instruction", "prompt", *QUESTION_KEYS, "q")
ANSWER_NAMES = (*ANSWER_KEYS, "a", "chosen", "correct_answer", "best_answer", "final_answer", "gold_answer")
COMPARED_CHARS = 64  # of a text, which show that another holds it

_CODE = re.compile(r"(?=.*[0-9])[!-~]+|[0-9][0-9 :./T+-]*|\w+://\S+")  # an id, a number, a date or an address
_ID_NAME = re.compile(r"(?i:(?:.*[._ -])?(?:u?u?id|idx|index|url|date|time|timestamp|role|from))|.*[a-z]I[Dd]")
_WRONG_NAME = re.compile(r"reject|negative|wrong|incorrect|distractor|(?<![a-z])bad|worse|loser", re.IGNORECASE)
_LETTER = re.compile(r"\(?[A-J][.)]?")
_LIST_INDEX = re.compile(r"\.[0-9]+(?=\.|$)")


def failure(survey: Survey, has_header: bool) -> str:
    if not survey.sample:
        return "it holds no records."
    if not survey.keys:
        line, value = survey.sample[0]
        return f"no usable record; line {line}: {value if isinstance(value, BadRecordError) else 'no columns'}."
    if has_header and any(map(_is_data, survey.keys)) and not _called(list(survey.keys), (*PROMPT_KEYS, *ANSWER_KEYS)):
        return _no_header(survey)
    remarks = "".join(f" {remark}" for remark in survey.recogniser.remarks.values())
    if empty := _empty_column(survey):  # the remedy is to fill it, and no flag
        return f"the column {empty} is empty.{remarks} {columns_found(survey)}"
    return f"{_cause(survey)}.{remarks} {columns_found(survey)} {_suggestion(survey)}".rstrip()


def columns_found(survey: Survey) -> str:
    if len(survey.sample) == 1 and _is_by_column(survey.sample[0][1]):
        return 'It holds columns, not records. From pandas, save it with to_json(path, orient="records").'
    if survey.texts:
        return f"Text columns: {_listing(list(survey.texts))}."
    return f"None of its columns holds text: {_listing(list(survey.keys))}."


def _empty_column(survey: Survey) -> str | None:
    """One that the file's shape would need, going by the names alone."""
    row = dict.fromkeys(map(fold, survey.keys), "text")
    named = Matcher(SHAPES, survey.flagged, lambda *_: False).match(row, row)
    return next((key for key in (named.needed if named else ()) if fold(key) not in survey.filled), None)


def _cause(survey: Survey) -> str:
    flagged = survey.flagged.values()
    for column in flagged:
        for path in column.paths if isinstance(column, Format) else ():
            if all(lookup(row, path) is None for _, row in survey.sample):
                return f"{column.flag} names the column {path!r}, which no row has"
    if not flagged and "chosen" in (keys := set(map(fold, survey.keys))) and keys.isdisjoint(REJECTED_KEYS):
        return "it has the column chosen, but none called rejected, which a preference needs too"
    given = " ".join(f"{column.flag} {shlex.quote(column.name)}" for column in flagged)
    return f"no row fits {given}" if given else "found no text, dialogue, or prompt with an answer"


def _is_data(key: str) -> bool:
    """Whether a cell of the first row is a sentence or a number, which the name of a column seldom is."""
    return is_prose(key.strip()) or len(key.split()) > 4 or key.strip().isdigit()


def _no_header(survey: Survey) -> str:
    cells = [key.strip() for key in survey.keys if key.strip()]
    if len(cells) > 3 and is_pointer(cells[-1]) and _is_data(cells[0]) and not cells[0].isdigit():
        names = ["question", *string.ascii_uppercase[: len(cells) - 2], "answer"]
    else:
        texts = [number for number, cell in enumerate(cells) if not _CODE.fullmatch(cell)]
        roles = dict(zip(texts, ("prompt", "answer"), strict=True)) if len(texts) == 2 else {}
        roles = {texts[0]: "text"} if len(texts) == 1 else roles
        if len(cells) == 2 and (cells[0].endswith("?") or all(map(_is_data, cells[: len(texts)]))) and texts[:1] == [0]:
            roles = {0: "prompt", 1: "answer"}
        elif len(cells) == 2 and len(texts) == 2 and _is_data(cells[0]) != _is_data(cells[1]):
            roles = {number: "text" if _is_data(cell) else "label" for number, cell in enumerate(cells)}
        names = [roles.get(number, f"column{number + 1}") for number in range(len(cells))]
    return (
        f"it has no header: its first row, which begins {cells[0][:40]!r}, is data. If that row does name the columns, "
        "choose among them with --text-key, or --input-key and --output-key. Else add a first line that names them, "
        f"with the file's own separator, such as: {','.join(names[:MAX_LISTED])}"
    )


def _suggestion(survey: Survey) -> str:
    """Never a constant, an id, a letter without its options, one item of several, or a pair that leaves prose out."""
    texts = survey.texts
    letters = [path for path, values in texts.items() if all(map(_LETTER.fullmatch, values))]
    kinds = Counter(_LIST_INDEX.sub("", path) for path in texts)
    several = {path for path in texts if kinds[_LIST_INDEX.sub("", path)] > 1}
    columns = [
        path
        for path, values in texts.items()
        if path not in several and path not in letters and fold(path) not in survey.recogniser.remarks
        if not _ID_NAME.fullmatch(path) and not _WRONG_NAME.search(path)
        if len(values) == 1 or len(set(values)) > 1
    ][: MAX_LISTED * MAX_LISTED]
    answers = _called(columns, ANSWER_NAMES)
    columns = [path for path in columns if path in answers or not all(map(_CODE.fullmatch, texts[path]))]
    if letters or (several and any(all(map(is_pointer, texts[path])) for path in answers)):
        return "For multiple choice, name the columns question, A, B, C and so on, and answer."
    prose = [path for path in columns if any(map(is_prose, texts[path]))]
    asking = _called(columns, ASKING_NAMES) or [path for path in prose if texts[path][0].rstrip().endswith("?")]
    prompts = [*asking, *_called(columns, PROMPT_KEYS)]
    # Siblings, such as info.question and info.answer, were most likely written as a pair.
    pairs = sorted(itertools.product(prompts, answers), key=lambda pair: _parent(pair[0]) != _parent(pair[1]))
    passages = [path for path in _called(columns, (*DETAIL_KEYS, *PASSAGE_KEYS)) if not _LIST_INDEX.search(path)]
    others = [path for path in columns if path not in (*asking, *passages)]
    if len(asking) == 1 and len(others) == 1 and not several:
        pairs.append((asking[0], others[0]))
    if answers and len(likely := [path for path in prose if path not in answers]) == 1:
        pairs.append((likely[0], answers[0]))
    for prompt, answer in (pair for pair in pairs if pair[0] != pair[1]):
        asked = [prompt, *(path for path in passages[:1] if path not in (prompt, answer))]
        if _leaves_out_prose(survey, [*asked, answer]):
            continue
        flag = (
            ["--prompt-format", r"\n\n".join(f"{{{path}}}" for path in asked)] if asked[1:] else ["--input-key", prompt]
        )
        return f"Try: {shlex.join([*flag, '--output-key', answer])}"
    labels = [path for path in texts if 1 < len(set(texts[path])) <= len(texts[path]) / 2 and path not in prose]
    if len(prose) == len(labels) == 1 and not (answers or asking or several):
        text, label = (shlex.quote(some[0][:200]) for some in (prose, labels))
        return f"For labels, try: --input-key {text} --output-key {label}. For the text alone: --text-key {text}"
    how = "Name the columns with --input-key and --output-key, build them with --prompt-format and --answer-format"
    if len(likely := prose or columns) == 1 and not answers and not asking and not several:
        return f"{how}, or try: --text-key {shlex.quote(likely[0][:200])}"
    return f"{how}, or name plain text with --text-key." * bool(texts)


def _leaves_out_prose(survey: Survey, chosen: list[str]) -> bool:
    """Whether another column has sentences that vary, and are no wrong answer and no copy of a chosen column."""
    starts = [survey.texts[path][0][:COMPARED_CHARS] for path in chosen]
    return any(
        any(map(is_prose, values)) and not any(start in values[0] for start in starts if is_prose(start))
        for path, values in survey.texts.items()
        if path not in chosen and not _WRONG_NAME.search(path) and (len(values) == 1 or len(set(values)) > 1)
    )


def _is_by_column(whole: Any) -> bool:
    """Whether it is a table as pandas writes one by default: an object for each column, keyed by row number."""
    columns = whole.values() if isinstance(whole, dict) else [None]
    return all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns)


def _called(columns: list[str], names: tuple[str, ...]) -> list[str]:
    """The columns whose path ends in one of the names or its plural, list indices aside; the likeliest first."""
    ends = {column: fold(column).rstrip(".0123456789").rpartition(".")[2].removesuffix("s") for column in columns}
    return [path for name in names for path in [c for c in columns if ends[c].replace(" ", "_") == name][:MAX_LISTED]]


def _parent(column: str) -> str:
    return column.rpartition(".")[0]


def _listing(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
