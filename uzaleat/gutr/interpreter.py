"""Walks the syntax tree. Plain values are computed at once; tensors only grow the graph."""

import contextlib
import enum
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, GraphError, Tensor, traced_at
from uzaleat.graph.packs.functions import pack_function
from uzaleat.gutr import limits, operators, syntax
from uzaleat.gutr.diagnostics import Frame, GutrError, Origin, error_at, quoted, suggestion
from uzaleat.gutr.foreign import ForeignCalls
from uzaleat.gutr.operators import Subscript
from uzaleat.gutr.signatures import check_arguments
from uzaleat.gutr.source import Place
from uzaleat.gutr.tensors import Call, Tensors
from uzaleat.gutr.values import Builtin, Closure, Record, Scope, Value, describe, is_number
from uzaleat.gutr.weights import Weights
from uzaleat.options import counted
from uzaleat.packs import installed_ops

_PYTHON_FRAMES_PER_CALL = 25  # enough for ordinary code; more ends in a RecursionError, which is reported too
_FAILURES = (UzaleatError, ArithmeticError, RecursionError, MemoryError)


class Returned(NamedTuple):
    value: Value
    place: Place


class _Jump(enum.Enum):
    BREAK = enum.auto()
    CONTINUE = enum.auto()


_Outcome = Returned | _Jump | None  # how a statement ended; None goes on to the next
Loader = Callable[[syntax.Import, dict[str, Value]], Value]  # runs an import, given the values of its fields


class Interpreter:
    """One run of one program: its calls in progress and its budget."""

    def __init__(self, weights: Weights) -> None:
        self.builtins = Scope({})
        self.budget = limits.Budget()
        self.tensors = Tensors(self.budget, weights)
        self.foreign = ForeignCalls(self.budget, self._call_back)
        self._frames: tuple[Frame, ...] = ()
        self._builtin_calls: list[Place] = []

    def run(self, top_level: syntax.Block, scope: Scope, load: Loader, imported_by: syntax.Import | None) -> None:
        frame = imported_by and Frame(imported_by.target, imported_by.place, "imported")
        with self._within(frame) if frame else self._entered():
            for node in top_level:
                if not isinstance(node, syntax.Import):
                    self._block((node,), scope)
                    continue
                try:
                    scope.names[node.name] = load(node, self._fields(node.fields, scope))
                except _FAILURES as failure:
                    raise self.placed(failure, node.place) from None

    def call_for_host(
        self, function: Closure | Builtin, arguments: list[Value], defined_at: Place, call: Call | None = None
    ) -> Returned:
        """With no `call` this traces the function, and the host will replay the graph that it builds."""
        with self._entered(call, tracing=call is None):
            try:
                if isinstance(function, Builtin):
                    return Returned(self.apply(function, arguments, {}, defined_at), defined_at)
                check_arguments(function, len(arguments), ())
                return self._invoke(function, arguments, {}, called_at=None)
            except _FAILURES as failure:
                raise self.placed(failure, defined_at) from None

    def look_up(self, name: str, scope: Scope) -> Value:
        for each in scope.outwards():
            if name in each.names:
                return each.names[name]
        if function := pack_function(name):
            return Builtin(name, function, foreign=True)
        known = ["true", "false", "nil", *(known for each in scope.outwards() for known in each.names)]
        known += [op.name for op in installed_ops()]
        raise UzaleatError(f"unknown name {quoted(name)}{suggestion(name, known)}")

    def is_true(self, value: Value) -> bool:
        if isinstance(value, Axis):
            raise UzaleatError(f"a condition cannot be {describe(value)}")
        return self.tensors.truth(value) if isinstance(value, Tensor) else bool(value)

    @contextlib.contextmanager
    def _entered(self, call: Call | None = None, tracing: bool = False) -> Iterator[None]:
        self.budget.refill()
        self.tensors.enter(call, tracing)
        python_limit = sys.getrecursionlimit()
        sys.setrecursionlimit(python_limit + limits.CALL_DEPTH * _PYTHON_FRAMES_PER_CALL)
        try:
            yield
        finally:
            sys.setrecursionlimit(python_limit)

    @contextlib.contextmanager
    def _within(self, frame: Frame) -> Iterator[None]:
        callers = self._frames
        self._frames = (frame, *callers)
        try:
            yield
        finally:
            self._frames = callers

    def placed(self, failure: BaseException, place: Place) -> GutrError:
        match failure:
            case GutrError():
                return failure
            case GraphError(origin=Origin()):  # found late, but it knows where its tensor was made
                return GutrError(str(failure))
            case RecursionError():
                message = "calls and expressions are nested too deeply here"
            case MemoryError():
                message = "there is not enough memory for this"
            case ArithmeticError():
                message = "the result is not a finite number"
            case _:
                message = str(failure)
        return error_at(place, message, self._frames)

    def _build(self, place: Place, operation: Callable[..., Value], *operands: Any) -> Value:
        """Do something that may make tensors, which remember the place."""
        with traced_at(Origin(place, self._frames)):
            result = operation(*operands)
        self.tensors.pay_for(result)
        return result

    # Statements

    def _block(self, block: syntax.Block, scope: Scope) -> _Outcome:
        for statement in block:
            try:
                self.budget.spend()
                outcome = self._execute(statement, scope)
            except _FAILURES as failure:
                raise self.placed(failure, statement.place) from None
            if outcome is not None:
                return outcome
        return None

    def _execute(self, node: syntax.Statement, scope: Scope) -> _Outcome:
        match node:
            case syntax.Assign():
                self._assign(node.target, self._evaluate(node.value, scope), scope)
            case syntax.Update():
                self._update(node, scope)
            case syntax.Evaluate():
                self._evaluate(node.value, scope)
            case syntax.If():
                return self._block(node.then if self._test(node.condition, scope) else node.otherwise, scope)
            case syntax.While():
                return self._loop(iter(lambda: self._test(node.condition, scope), False), node.body, scope)
            case syntax.For():
                return self._loop(self._count(node, scope), node.body, scope)
            case syntax.Break():
                return _Jump.BREAK
            case syntax.Continue():
                return _Jump.CONTINUE
            case syntax.Return():
                return Returned(self._evaluate(node.value, scope), node.place)
        return None

    def _loop(self, turns: Iterator[object], body: syntax.Block, scope: Scope) -> _Outcome:
        for _ in turns:
            self.budget.spend()
            outcome = self._block(body, scope)
            if outcome is _Jump.BREAK:
                break
            if isinstance(outcome, Returned):
                return outcome
        return None

    def _count(self, node: syntax.For, scope: Scope) -> Iterator[None]:
        """Set a loop's variable for each of its turns."""
        start, end, step = (self._bound(bound, scope) for bound in (node.start, node.end, node.step))
        if step == 0:
            raise error_at(node.step.place, "a loop's step cannot be 0", self._frames)
        for turn in itertools.count():
            value = start + turn * step  # not a running sum, in which a float step's error would grow
            if value >= end if step > 0 else value <= end:
                return
            scope.names[node.name] = value
            yield None

    def _bound(self, node: syntax.Expression, scope: Scope) -> int | float:
        value = self._evaluate(node, scope)
        if not is_number(value):
            raise error_at(node.place, f"a loop counts with numbers, not with {describe(value)}", self._frames)
        return value

    def _test(self, node: syntax.Expression, scope: Scope) -> bool:
        try:
            return self.is_true(self._evaluate(node, scope))
        except _FAILURES as failure:
            raise self.placed(failure, node.place) from None

    def _assign(self, target: syntax.Expression, value: Value, scope: Scope) -> None:
        self.budget.spend()
        match target:
            case syntax.Name():
                scope.names[target.name] = value
            case syntax.List():
                if not isinstance(value, list) or len(value) != len(target.items):
                    message = f"cannot unpack {describe(value)} into {counted(len(target.items), 'name')}"
                    raise error_at(target.place, message, self._frames)
                for part, item in list(zip(target.items, value, strict=True)):  # a part may change `value` itself
                    self._assign(part, item, scope)
            case syntax.Index() | syntax.Member():
                subject, subscripts = self._locate(target, scope)
                operators.set_item(subject, subscripts, value)
                if isinstance(subject, Record):
                    subject.places[str(subscripts[0])] = target.place

    def _update(self, node: syntax.Update, scope: Scope) -> None:
        if isinstance(node.target, syntax.Name):
            old = self._evaluate(node.target, scope)
            scope.names[node.target.name] = self._combine(node, old, self._evaluate(node.value, scope))
        else:
            subject, subscripts = self._locate(node.target, scope)  # once, for it may call a function
            old = operators.get_item(subject, subscripts, self.budget)
            operators.set_item(subject, subscripts, self._combine(node, old, self._evaluate(node.value, scope)))

    # Expressions

    def _evaluate(self, node: syntax.Expression, scope: Scope) -> Value:
        try:
            self.budget.spend()
            match node:
                case syntax.Name():
                    return self.look_up(node.name, scope)
                case syntax.Constant():
                    return node.value
                case syntax.Binary():
                    return self._combine(node, self._evaluate(node.left, scope), self._evaluate(node.right, scope))
                case syntax.Call():
                    return self._call(node, scope)
                case syntax.Index() | syntax.Member():
                    return self._build(node.place, operators.get_item, *self._locate(node, scope), self.budget)
                case syntax.Logical(operator="&&"):
                    return self._test(node.left, scope) and self._test(node.right, scope)
                case syntax.Logical():
                    return self._test(node.left, scope) or self._test(node.right, scope)
                case syntax.Unary(operator="!"):
                    return not self._test(node.operand, scope)
                case syntax.Unary():
                    return self._build(node.place, operators.negate, self._evaluate(node.operand, scope))
                case syntax.List():
                    return [self._evaluate(item, scope) for item in node.items]
                case syntax.Record():
                    places = {field.name: field.place for field in node.fields}
                    return Record(self._fields(node.fields, scope), places)
                case syntax.Function():
                    return Closure(node, scope)
        except _FAILURES as failure:
            raise self.placed(failure, node.place) from None

    def _combine(self, node: syntax.Binary | syntax.Update, left: Value, right: Value) -> Value:
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            return self._build(node.place, operators.binary, node.operator, left, right, self.budget)
        return operators.binary(node.operator, left, right, self.budget)

    def _fields(self, fields: tuple[syntax.Field, ...], scope: Scope) -> dict[str, Value]:
        return {field.name: self._evaluate(field.value, scope) for field in fields}

    def _locate(self, node: syntax.Index | syntax.Member, scope: Scope) -> tuple[Value, list[Subscript]]:
        """The value that is reached into, and the subscripts. `s.a` is `s["a"]`, but for records only."""
        subject = self._evaluate(node.subject, scope)
        if isinstance(node, syntax.Index):
            return subject, [self._subscript(subscript, scope) for subscript in node.subscripts]
        if not isinstance(subject, Record):
            advice = f". Did you mean `{node.name}(...)`?" if node.name in self.builtins.names else ""
            raise UzaleatError(f"only a record has fields, and this is {describe(subject)}{advice}")
        return subject, [node.name]

    def _subscript(self, node: syntax.Expression | syntax.Span, scope: Scope) -> Subscript:
        if isinstance(node, syntax.Span):
            return slice(*[None if bound is None else self._evaluate(bound, scope) for bound in node])
        return self._evaluate(node, scope)

    # Calls

    def _call(self, node: syntax.Call, scope: Scope) -> Value:
        function = self._evaluate(node.callee, scope)
        if not isinstance(function, Closure | Builtin):
            name = node.callee.name if isinstance(node.callee, syntax.Name) else ""
            hiding = ". It hides the builtin of that name" if name in self.builtins.names else ""
            raise UzaleatError(f"{quoted(name) if name else 'this'} is {describe(function)}, not a function{hiding}")
        positional = [self._evaluate(argument, scope) for argument in node.positional]
        return self.apply(function, positional, self._fields(node.named, scope), node.place)

    def _call_back(self, function: Closure | Builtin, arguments: list[Value]) -> Value:
        """A call by the builtin that is running, of a function that it was handed."""
        return self.apply(function, arguments, {}, self._builtin_calls[-1])

    def apply(self, function: Closure | Builtin, positional: list[Value], named: dict[str, Value], at: Place) -> Value:
        check_arguments(function, len(positional), named)
        self.budget.spend(limits.STEPS_PER_CALL)
        if isinstance(function, Closure):
            return self._invoke(function, positional, named, at).value
        self._builtin_calls.append(at)
        try:
            if function.foreign:
                return self._build(at, self.foreign.call, function, positional, named)
            with traced_at(Origin(at, self._frames)):
                result: Value = function.function(*positional, **named)
            return result
        finally:
            self._builtin_calls.pop()

    def _invoke(
        self, closure: Closure, positional: list[Value], named: dict[str, Value], called_at: Place | None
    ) -> Returned:
        definition = closure.definition
        if len(self._frames) >= limits.CALL_DEPTH:
            raise UzaleatError(f"calls are nested more than {limits.CALL_DEPTH} deep. Is this recursion endless?")
        given = {parameter.name: value for parameter, value in zip(definition.parameters, positional, strict=False)}
        scope = Scope(given | named, closure.scope)
        with self._within(Frame(closure.name, called_at)):
            for parameter in definition.parameters:
                if parameter.default and parameter.name not in scope.names:
                    scope.names[parameter.name] = self._evaluate(parameter.default, scope)
            outcome = self._block(definition.body, scope)
        return outcome if isinstance(outcome, Returned) else Returned(None, definition.place)
