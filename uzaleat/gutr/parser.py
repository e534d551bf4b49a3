"""Text to a syntax tree, refusing what the grammar lets through but can never run."""

import math
import re
from collections.abc import Sequence
from typing import Any

from lark import Token, Tree, UnexpectedInput

from uzaleat.gutr import limits, syntax
from uzaleat.gutr.diagnostics import error_at, quoted
from uzaleat.gutr.parse_table import gutr_parser
from uzaleat.gutr.source import Place, Source
from uzaleat.gutr.syntax import Block, Expression, Field, Parameter, Statement
from uzaleat.gutr.syntax_errors import explain_syntax_error

_CONSTANTS = {"true": True, "false": False, "nil": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", '"': '"', "\\": "\\"}


def parse_block(source: Source) -> Block:
    try:
        tree = gutr_parser().parse(source.text)
    except UnexpectedInput as error:
        raise explain_syntax_error(error, source, gutr_parser()) from None
    block: Block = _Builder(source).build(tree, depth=0)
    _check_placing(tuple(s for s in block if not isinstance(s, syntax.Import)), in_function=False, in_loop=False)
    _check_distinct([statement for statement in block if isinstance(statement, syntax.Import)], "import's name")
    return block


class _Builder:
    """A method for each rule of the grammar, given the rule's place and its children, already built."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def build(self, tree: Tree[Token], depth: int) -> Any:
        place = Place(self._source, 0, 0) if tree.meta.empty else self._place(tree.meta)
        if depth > limits.NESTING and not tree.meta.empty:
            raise error_at(place, f"this is nested more than {limits.NESTING} deep. Give some of its parts names")
        children = [self.build(child, depth + 1) if isinstance(child, Tree) else child for child in tree.children]
        return getattr(self, tree.data)(place, *children)

    def _place(self, stretch: Any) -> Place:
        """The place of a token, or of a tree's `meta`."""
        return Place(self._source, stretch.start_pos, stretch.end_pos)

    def block(self, _: Place, *statements: Statement) -> Block:
        return statements

    def named_function(self, _: Place, name: Token, parameters: tuple[Parameter, ...], *rest: Any) -> Statement:
        place = self._place(name)
        function = self.function(place, parameters, *rest)._replace(name=name.value)
        return syntax.Assign(place, self.name(place, name), function)

    def named_record(self, _: Place, name: Token, fields: tuple[Field, ...]) -> Statement:
        place = self._place(name)
        return syntax.Assign(place, self.name(place, name), syntax.Record(place, fields))

    def assign(self, place: Place, target: Expression, value: Expression) -> Statement:
        _check_target(target)
        return syntax.Assign(target.place, target, value)

    def update(self, _: Place, target: Expression, operator: Token, value: Expression) -> Statement:
        if not isinstance(target, syntax.Name | syntax.Index | syntax.Member):
            raise error_at(target.place, f"`{operator}` needs a name, an item or a field on its left")
        return syntax.Update(self._place(operator), operator[0], target, value)

    def if_(self, place: Place, condition: Expression, then: Block, otherwise: Block | syntax.If | None) -> Statement:
        return syntax.If(place, condition, then, (otherwise,) if isinstance(otherwise, syntax.If) else otherwise or ())

    def for_(
        self, place: Place, name: Token, start: Expression, end: Expression, step: Expression | None, body: Block
    ) -> Statement:
        return syntax.For(place, name.value, start, end, step or syntax.Constant(place, 1), body)

    def return_(self, place: Place, value: Expression | None) -> Statement:
        return syntax.Return(place, value or syntax.Constant(place, None))

    def import_(self, _: Place, literal: Token, alias: Token | None, fields: tuple[Field, ...] = ()) -> Statement:
        place = self._place(literal)
        target = str(self.string(place, literal).value)
        name = alias.value if alias else re.split("[/:]", target)[-1].removesuffix(".gutr")
        if not name.isidentifier():
            raise error_at(place, f"{quoted(name)} cannot be a name. Give one, as in `import {literal[:60]} as other;`")
        return syntax.Import(place, target, name, fields)

    evaluate = syntax.Evaluate
    while_ = syntax.While
    break_ = syntax.Break
    continue_ = syntax.Continue

    def function(self, place: Place, parameters: tuple[Parameter, ...], *note_and_body: Any) -> syntax.Function:
        body: Block = note_and_body[-1]
        _check_placing(body, in_function=True, in_loop=False)
        return syntax.Function(place, "fn", parameters, body)

    def parameters(self, _: Place, *parameters: Parameter) -> tuple[Parameter, ...]:
        if len(parameters) > limits.PARAMETERS:
            raise error_at(parameters[-1].place, f"a function has at most {limits.PARAMETERS} parameters")
        _check_distinct(parameters, "parameter")
        return parameters

    def parameter(self, _: Place, *children: Any) -> Parameter:
        *_note, name, default = children
        return Parameter(self._place(name), name.value, default)

    def note(self, _: Place, *_name: Token) -> None:
        """Type notes are for the reader."""

    def fields(self, _: Place, *fields: Field) -> tuple[Field, ...]:
        _check_distinct(fields, "field")
        return fields

    def field(self, _: Place, name: Token, value: Expression) -> Field:
        return Field(self._place(name), name.value, value)

    def logical(self, _: Place, left: Expression, operator: Token, right: Expression) -> Expression:
        return syntax.Logical(self._place(operator), operator.value, left, right)

    def binary(self, _: Place, left: Expression, operator: Token, right: Expression) -> Expression:
        return syntax.Binary(self._place(operator), operator.value, left, right)

    def unary(self, place: Place, operator: Token, operand: Expression) -> Expression:
        return syntax.Unary(place, operator.value, operand)

    def call(self, place: Place, callee: Expression, *arguments: Expression | Field) -> Expression:
        positional: list[Expression] = []
        named: list[Field] = []
        for argument in arguments:
            if isinstance(argument, Field):
                named.append(argument)
            elif named:
                raise error_at(argument.place, "this argument needs a name, since it follows a named one")
            else:
                positional.append(argument)
        _check_distinct(named, "argument")
        return syntax.Call(place, callee, tuple(positional), tuple(named))

    def index(self, place: Place, subject: Expression, *subscripts: Expression | syntax.Span) -> Expression:
        return syntax.Index(place, subject, subscripts)

    def span(self, _: Place, start: Expression | None, end: Expression | None) -> syntax.Span:
        return syntax.Span(start, end)

    def member(self, _: Place, subject: Expression, name: Token) -> Expression:
        return syntax.Member(self._place(name), subject, name.value)

    def name(self, place: Place, name: Token) -> Expression:
        return syntax.Name(place, name.value)

    def number(self, place: Place, digits: Token) -> Expression:
        if not digits.isdigit():
            if math.isinf(float(digits)):
                raise error_at(place, "this number is too large for a float")
            return syntax.Constant(place, float(digits))
        significant = digits.lstrip("0")[:20] or "0"  # `int` refuses thousands of digits, and 20 are too many already
        if int(significant) >= limits.INTEGER:
            raise error_at(place, "this number is too large for an int, which has 64 bits. Write it as a float")
        return syntax.Constant(place, int(significant))

    def string(self, place: Place, literal: Token) -> syntax.Constant:
        def unescape(escape: re.Match[str]) -> str:
            if escape[1] not in _ESCAPES:
                where = Place(self._source, place.start + escape.start(), place.start + escape.end())
                raise error_at(where, f'unknown escape `{escape[0]}`. A string may hold \\n, \\t, \\r, \\" and \\\\')
            return _ESCAPES[escape[1]]

        return syntax.Constant(place, re.sub(r"\\(.)", unescape, literal)[1:-1])

    def constant(self, place: Place, word: Token) -> Expression:
        return syntax.Constant(place, _CONSTANTS[word.value])

    def list_(self, place: Place, *items: Expression) -> Expression:
        return syntax.List(place, items)

    record = syntax.Record


def _check_target(target: Expression) -> None:
    if isinstance(target, syntax.List):
        for item in target.items:
            _check_target(item)
    elif not isinstance(target, syntax.Name | syntax.Index | syntax.Member):
        raise error_at(target.place, "only a name, an item, a field or a list of those can be assigned to")


def _check_distinct(named: Sequence[Field | Parameter | syntax.Import], kind: str) -> None:
    seen = set()
    for item in named:
        if item.name in seen:
            raise error_at(item.place, f"the {kind} {quoted(item.name)} appears twice")
        seen.add(item.name)


def _check_placing(block: Block, in_function: bool, in_loop: bool) -> None:
    for statement in block:
        match statement:
            case syntax.If():
                _check_placing(statement.then + statement.otherwise, in_function, in_loop)
            case syntax.While() | syntax.For():
                _check_placing(statement.body, in_function, in_loop=True)
            case syntax.Break() | syntax.Continue() if not in_loop:
                raise error_at(statement.place, f"`{type(statement).__name__.lower()}` is not inside a loop")
            case syntax.Return() if not in_function:
                raise error_at(statement.place, "`return` is not inside a function")
            case syntax.Import():
                raise error_at(statement.place, "`import` belongs at the top level, outside all braces")
