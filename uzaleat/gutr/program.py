"""A program as the host sees it: parsed once, run for some sizes, and then traced or called."""

from collections.abc import Callable, Collection, Mapping

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine import Device, Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, ForwardResult, Tensor
from uzaleat.graph.tensor import nodes_behind
from uzaleat.gutr.builtins import builtins
from uzaleat.gutr.defaults import read_defaults
from uzaleat.gutr.diagnostics import choices, error_at, quoted
from uzaleat.gutr.five_functions import SIGNATURES, FiveFunctions
from uzaleat.gutr.imports import LAYERS, File, Finder, Linker, built_in_layers
from uzaleat.gutr.interpreter import Interpreter, Returned
from uzaleat.gutr.settings import Setting, Settings
from uzaleat.gutr.source import Place, Source, normalise
from uzaleat.gutr.top_level import TopLevel
from uzaleat.gutr.values import Builtin, Closure, Record, Value, describe, is_number
from uzaleat.gutr.weights import Weights, name_of

_RESULT_FIELDS = ("logits", "hidden", "extra_loss")


def _only_layers(key: str) -> Source:
    if key == LAYERS:
        return Source(key, built_in_layers())
    raise UzaleatError("this program is not from a file, so it has no neighbours")


def parse(source: str, filename: str, find: Finder = _only_layers, pack_ops: Collection[str] = ()) -> "Program":
    """Check the syntax of a program and of its imports. `filename` is only for errors: no file is opened.

    `pack_ops` are the names that it takes from packs, even if a function of that name is built in.
    """
    return Program(Linker(find).link(Source(filename, normalise(source))), pack_ops)


class Program:
    def __init__(self, main: File, pack_ops: Collection[str]) -> None:
        self.main, self.pack_ops = main, pack_ops
        self.own_functions = {name: place for name in SIGNATURES if (place := main.defines(name))}  # of the five

    @property
    def is_forward_pass(self) -> bool:
        return bool(self.main.defines("forward")) or not self.own_functions

    def check_complete(self) -> None:
        missing = [f"`{signature}`" for name, signature in SIGNATURES.items() if name not in self.own_functions]
        if missing and not self.is_forward_pass:
            message = f"a model with no `forward(tokens)` needs all five functions, and this lacks {', '.join(missing)}"
            raise error_at(next(iter(self.own_functions.values())), message)

    def run(
        self,
        globals: Mapping[str, int],
        settings: Mapping[str, Setting],
        output: Callable[[str], None],
        workspace: Workspace | None = None,
    ) -> "Module":
        """Run the top level, sharing nothing with earlier runs. `output` is given each line that the program prints."""
        return Module(self, globals, Settings(settings), output, workspace or Workspace(Device(ReferenceBackend())))

    def place_of(self, name: str) -> Place:
        """Where the top level last defines `name`, or else the start of the file."""
        return self.main.defines(name) or Place(self.main.source, 0, 0)


class Module:
    """A program whose top level has run."""

    def __init__(
        self,
        program: Program,
        sizes: Mapping[str, int],
        settings: Settings,
        output: Callable[[str], None],
        workspace: Workspace,
    ) -> None:
        self._program, self._vocab = program, sizes.get("V")
        self._weights = Weights(workspace)
        self._interpreter = Interpreter(self._weights)
        self._interpreter.builtins.names.update(builtins(self._interpreter, self._weights, output))
        for name in program.pack_ops:
            self._interpreter.builtins.names.pop(name, None)
        top = TopLevel(self._interpreter, self._weights, sizes, settings)
        top.run(program.main)
        self.globals = top.scope
        self.functions = FiveFunctions(self._interpreter, self._weights, top.scope, program.own_functions)
        self.settings: dict[str, Setting] = settings.in_force  # tracing may declare more
        self.defaults: dict[str, int | float] = self._read_defaults()

    def forward(self, tokens: Tensor) -> ForwardResult:
        """Trace the program's `forward`."""
        function, place = self.globals.names.get("forward"), self._program.place_of("forward")
        if not isinstance(function, Closure | Builtin):
            raise error_at(place, _no_forward(self.globals.names))
        result = _forward_result(returned := self._interpreter.call_for_host(function, [tokens], place))
        shape = result.logits.shape
        if len(shape) != 2 or shape[0] != TOKENS or self._vocab not in (None, shape[1]):
            expected = f"[tokens, {self._vocab or 'V'}], a score for each token of the vocabulary"
            raise error_at(returned.place, f"the logits must be {expected}, not {describe(result.logits)}")
        used = (x for node in nodes_behind([result.logits.node]) for x in node.outputs)
        self.functions.stored_by_host = set(filter(None, map(name_of, used)))
        return self._weights.starting_as_assigned(result)

    def _read_defaults(self) -> dict[str, int | float]:
        record = self.globals.names.get("defaults", Record({}))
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
