"""A program as the host sees it: parsed once, run for some sizes, and then traced."""

from collections.abc import Callable, Mapping

from uzaleat.graph import TOKENS, ForwardResult, Tensor
from uzaleat.gutr import syntax
from uzaleat.gutr.builtins import builtins
from uzaleat.gutr.defaults import read_defaults
from uzaleat.gutr.diagnostics import choices, error_at, quoted
from uzaleat.gutr.interpreter import Interpreter, Returned
from uzaleat.gutr.parser import parse_block
from uzaleat.gutr.settings import Setting, Settings
from uzaleat.gutr.source import Place, Source, normalise
from uzaleat.gutr.values import Closure, Record, Value, describe, is_number

_RESULT_FIELDS = ("logits", "hidden", "extra_loss")


def parse(source: str, filename: str) -> "Program":
    """Check a program's syntax. `filename` is only for errors: no file is opened."""
    return Program(Source(filename, normalise(source)))


class Program:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._top_level = parse_block(source)

    def run(
        self, globals: Mapping[str, int], settings: Mapping[str, Setting], output: Callable[[str], None]
    ) -> "Module":
        """Run the top level, sharing nothing with earlier runs. `output` is given each line that the program prints."""
        interpreter, declared = Interpreter(), Settings(settings)
        interpreter.builtins.names.update(builtins(interpreter, declared, output))
        interpreter.globals.names.update(globals)
        interpreter.run(self._top_level)
        return Module(self, interpreter, declared, globals.get("V"))

    def place_of(self, name: str) -> Place:
        """Where the top level last defines `name`, or else the start of the file."""
        for statement in reversed(self._top_level):
            match statement:
                case syntax.Assign(target=syntax.Name() as target) if target.name == name:
                    return target.place
        return Place(self._source, 0, 0)


class Module:
    """A program whose top level has run."""

    def __init__(self, program: Program, interpreter: Interpreter, settings: Settings, vocab: int | None) -> None:
        self._program = program
        self._interpreter = interpreter
        self._vocab = vocab
        self.settings: dict[str, Setting] = settings.in_force  # tracing may declare more
        self.defaults: dict[str, int | float] = self._read_defaults()

    def forward(self, tokens: Tensor) -> ForwardResult:
        """Trace the program's `forward`."""
        names = self._interpreter.globals.names
        function = names.get("forward")
        if not isinstance(function, Closure):
            raise error_at(self._program.place_of("forward"), _no_forward(names))
        result = _forward_result(returned := self._interpreter.trace(function, [tokens]))
        shape = result.logits.shape
        if len(shape) != 2 or shape[0] != TOKENS or self._vocab not in (None, shape[1]):
            expected = f"[tokens, {self._vocab or 'V'}], a score for each token of the vocabulary"
            raise error_at(returned.place, f"the logits must be {expected}, not {describe(result.logits)}")
        return result

    def _read_defaults(self) -> dict[str, int | float]:
        record = self._interpreter.globals.names.get("defaults", Record({}))
        place = self._program.place_of("defaults")
        if not isinstance(record, Record):
            raise error_at(
                place, f"`defaults` must be a record, as in `sect defaults {{ lr = 0.002; }}`, not {describe(record)}"
            )
        return read_defaults(record, place)


def _no_forward(names: Mapping[str, Value]) -> str:
    if "forward" in names:
        return f"`forward` must be a function of this program, not {describe(names['forward'])}"
    defined = [quoted(name) for name, value in names.items() if isinstance(value, Closure)]
    others = f". This program defines {', '.join(defined[:20])}" if defined else ""
    return f"a model needs `fn forward(tokens) {{ ... }}`, which returns logits{others}"


def _forward_result(returned: Returned) -> ForwardResult:
    value, place = returned
    if isinstance(value, Tensor):
        return ForwardResult(value)
    if not isinstance(value, Record):
        raise error_at(place, f"`forward` must return logits or `sect {{ logits = ...; }}`, not {describe(value)}")
    parts: dict[str, Tensor] = {}
    for name, part in value.fields.items():
        where = value.places.get(name, place)
        if name not in _RESULT_FIELDS:
            raise error_at(where, f"`forward` cannot return a field {quoted(name)}{choices(name, _RESULT_FIELDS)}")
        # A sum of losses that starts at 0 is still 0 if no layer adds to it.
        absent = part is None or (name == "extra_loss" and is_number(part) and part == 0)
        if isinstance(part, Tensor):
            parts[name] = part
        elif not absent:
            raise error_at(where, f"`{name}` must be a tensor, not {describe(part)}")
    if "logits" not in parts:
        raise error_at(place, "the record that `forward` returns has no `logits`")
    return ForwardResult(**parts)
