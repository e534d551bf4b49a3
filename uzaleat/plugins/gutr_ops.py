"""Which installed ops a GUTR program calls. Its model file names their packs, for a machine that lacks them."""

import contextlib
from collections.abc import Collection

from uzaleat.gutr import GutrError
from uzaleat.gutr.names import outside_names
from uzaleat.op_listing import InstalledOp, installed_ops


def _named_in(text: str, op: InstalledOp) -> bool:
    with contextlib.suppress(GutrError):  # running it will say what is wrong
        return op.name in text and op.name in outside_names(text)
    return False


def ops_called_by(texts: Collection[str]) -> dict[str, list[str]]:
    """The pack and its version, by the op's name."""
    return {op.name: [op.pack, op.version] for op in installed_ops() if any(_named_in(text, op) for text in texts)}


def is_callable(op: InstalledOp) -> bool:
    """It is not, if the language has a use of its own for the name, or cannot spell it."""
    return _named_in(f"{op.name}();", op)
