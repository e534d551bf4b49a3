"""Says in a programmer's words why lark refused a text."""

from itertools import takewhile

from lark import Lark, Token, UnexpectedInput, UnexpectedToken

from uzaleat.gutr.diagnostics import GutrError, error_at, quoted
from uzaleat.gutr.source import Place, Source

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_PUNCTUATION = {
    "SEMICOLON": ";",
    "COMMA": ",",
    "RPAR": ")",
    "RSQB": "]",
    "RBRACE": "}",
    "LBRACE": "{",
}
# Habits from other languages, by the text at which the parser stops.
_HABITS = {
    "#": "A comment starts with `//`",
    "'": "A string is written in double quotes",
    "@": "Multiply matrices with `matmul(a, b)`",
    "**": "A power is written `pow(a, b)`",
    "^": "Write `pow(a, b)` for a power, or `xor(a, b)`",
    "&": "Did you mean `&&`?",
    "|": "Did you mean `||`?",
    "?": "Choose with `if`, or between tensors with `where(condition, a, b)`",
    "and": "Did you mean `&&`?",
    "or": "Did you mean `||`?",
    "in": "A loop is written `for i = start, end { ... }`",
}


def explain_syntax_error(error: UnexpectedInput, source: Source, lark: Lark) -> GutrError:
    if not isinstance(error, UnexpectedToken):
        return _stray_character(source, error.pos_in_stream or 0)

    found = error.token
    at_end = found.type == "$END"
    start = len(source.text) if at_end else found.start_pos or 0
    before = list(takewhile(lambda token: (token.start_pos or 0) < start, lark.lex(source.text)))
    accepted = _accepted_after(before, lark)
    after_previous = (before[-1].end_pos or 0) if before else 0

    for opening in (start, start - 1):  # an open comment is lexed as a division and a multiplication
        if opening >= after_previous - 1 and source.text.startswith("/*", opening):
            return error_at(Place(source, opening, opening + 2), "this comment is never closed with `*/`")
    # What is missing belongs after the last good token, which may be many lines above the first bad one.
    gap = Place(source, after_previous, after_previous)
    if "SEMICOLON" in accepted and "NAME" not in accepted and (at_end or "\n" in source.text[after_previous:start]):
        return error_at(gap, "expected `;` at the end of the statement")
    if at_end:
        if bracket := _innermost_open(before):
            return error_at(_place(source, bracket), f"this `{bracket}` is never closed with `{_CLOSING[bracket]}`")
        return error_at(gap, f"expected {_expectation(accepted)}, but the file ends here")
    message = f"expected {_expectation(accepted)}, but found {quoted(found)}"
    advice = _advice(found, before, accepted)
    return error_at(_place(source, found), f"{message}. {advice}" if advice else message)


def _stray_character(source: Source, start: int) -> GutrError:
    character, place = source.text[start], Place(source, start, start + 1)
    if character == '"':
        return error_at(place, 'this string is not closed with `"` on its line')
    shown = f"`{character}`" if character.isprintable() else f"U+{ord(character):04X}"
    advice = f". {_HABITS[character]}" if character in _HABITS else ""
    return error_at(place, f"unexpected character {shown}{advice}")


def _accepted_after(tokens: list[Token], lark: Lark) -> set[str]:
    # The error's own list is too short: an LALR parser may reduce several rules before it finds the token wrong.
    parser = lark.parse_interactive("")
    for token in tokens:
        parser.feed_token(token)
    return set(parser.accepts())  # type: ignore[no-untyped-call]


def _place(source: Source, token: Token) -> Place:
    return Place(source, token.start_pos or 0, token.end_pos or 0)


def _innermost_open(tokens: list[Token]) -> Token | None:
    brackets = []
    for token in tokens:
        if token.value in _CLOSING:
            brackets.append(token)
        elif token.value in _CLOSING.values():
            brackets.pop()
    return brackets[-1] if brackets else None


def _expectation(accepted: set[str]) -> str:
    """Of all the tokens that could come next, the few worth naming: an operator nearly always could."""
    if "WHILE" in accepted:
        return "a statement"
    if "NUMBER" in accepted:
        return "a value"
    if accepted == {"STRING"}:
        return 'a file or model in double quotes, as in `import "gpt";`'
    named = ["a name"] if "NAME" in accepted else []
    named += [f"`{text}`" for terminal, text in _PUNCTUATION.items() if terminal in accepted]
    return " or ".join(named) or ("`=`" if "EQUAL" in accepted else "`(`")


def _advice(found: Token, before: list[Token], accepted: set[str]) -> str | None:
    previous = before[-1].value if before else ""
    if found == "*" and previous == "*":
        return _HABITS["**"]
    if found == "=" and "COMPARE" in accepted:
        return "To compare, write `==`"
    if found.type == "COMPARE" and "PLUS" in accepted:
        return "Join two comparisons with `&&`"
    if previous in ("def", "func", "function"):
        return "A function starts with `fn`"
    if previous == "elif":
        return "Did you mean `else if`?"
    if found.type != "NAME" and found.isalpha() and "NAME" in accepted:
        return "That word is reserved"
    return _HABITS.get(found.value)
