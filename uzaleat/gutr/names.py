"""The names that a file takes from outside."""

from collections.abc import Iterator

from uzaleat.gutr import syntax
from uzaleat.gutr.parser import parse_block
from uzaleat.gutr.program import parse
from uzaleat.gutr.source import Source, normalise


def _nodes(root: tuple[object, ...]) -> Iterator[object]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += [part for part in node if isinstance(part, tuple)]


def _targets(target: syntax.Expression) -> Iterator[str]:
    if isinstance(target, syntax.Name):
        yield target.name
    for item in target.items if isinstance(target, syntax.List) else ():
        yield from _targets(item)


def outside_names(text: str) -> set[str]:
    """Those that it reads, but binds in no scope at all, and that are not built in."""
    empty = parse("", "").run({}, {}, lambda line: None)
    read, bound = set(), {name for scope in empty.globals.outwards() for name in scope.names}
    for node in _nodes(parse_block(Source("", normalise(text)))):
        if isinstance(node, syntax.Name):
            read.add(node.name)
        elif isinstance(node, syntax.Assign):
            bound.update(_targets(node.target))
        elif isinstance(node, syntax.Parameter | syntax.For | syntax.Import):
            bound.add(node.name)
    return read - bound
