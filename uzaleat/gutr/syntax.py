"""The syntax tree. A node's `place` is what an error in it marks.

Nodes are named tuples since those classes are several times quicker to define than dataclasses, at every start.
"""

from typing import NamedTuple

from uzaleat.gutr.source import Place


class Constant(NamedTuple):
    place: Place
    value: bool | int | float | str | None


class Name(NamedTuple):
    place: Place
    name: str


class List(NamedTuple):
    place: Place
    items: "tuple[Expression, ...]"


class Field(NamedTuple):
    """`name = value`, in a record or as a named argument."""

    place: Place
    name: str
    value: "Expression"


class Record(NamedTuple):
    place: Place
    fields: tuple[Field, ...]


class Parameter(NamedTuple):
    place: Place
    name: str
    default: "Expression | None"


class Function(NamedTuple):
    place: Place
    name: str
    parameters: tuple[Parameter, ...]
    body: "Block"


class Unary(NamedTuple):
    place: Place
    operator: str
    operand: "Expression"


class Binary(NamedTuple):
    place: Place
    operator: str
    left: "Expression"
    right: "Expression"


class Logical(NamedTuple):
    """`&&` or `||`, whose right side may go unevaluated."""

    place: Place
    operator: str
    left: "Expression"
    right: "Expression"


class Call(NamedTuple):
    place: Place
    callee: "Expression"
    positional: "tuple[Expression, ...]"
    named: tuple[Field, ...]


class Span(NamedTuple):
    """`start:end` between the brackets of an `Index`."""

    start: "Expression | None"
    end: "Expression | None"


class Index(NamedTuple):
    place: Place
    subject: "Expression"
    subscripts: "tuple[Expression | Span, ...]"


class Member(NamedTuple):
    place: Place
    subject: "Expression"
    name: str


Expression = Constant | Name | List | Record | Function | Unary | Binary | Logical | Call | Index | Member


class Assign(NamedTuple):
    """Also what a named `fn` or `sect` becomes."""

    place: Place
    target: Expression  # a Name, Index or Member, or a List of targets
    value: Expression


class Update(NamedTuple):
    """`+=` and its kin."""

    place: Place
    operator: str
    target: Name | Index | Member
    value: Expression


class Evaluate(NamedTuple):
    place: Place
    value: Expression


class If(NamedTuple):
    place: Place
    condition: Expression
    then: "Block"
    otherwise: "Block"


class While(NamedTuple):
    place: Place
    condition: Expression
    body: "Block"


class For(NamedTuple):
    place: Place
    name: str
    start: Expression
    end: Expression
    step: Expression
    body: "Block"


class Break(NamedTuple):
    place: Place


class Continue(NamedTuple):
    place: Place


class Return(NamedTuple):
    place: Place
    value: Expression


class Import(NamedTuple):
    place: Place
    target: str
    name: str
    fields: tuple[Field, ...]  # the sizes and settings that it is given


Statement = Import | Assign | Update | Evaluate | If | While | For | Break | Continue | Return
Block = tuple[Statement, ...]
