import pytest

from tests.gutr.suite import SIZES
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.leaves import Input
from uzaleat.gutr import parse


@pytest.fixture
def tokens():
    return Input("tokens", (TOKENS,), "int32")()


@pytest.fixture
def run():
    """Run a program's top level at tiny sizes."""

    def run(source, settings=None, output=print, **sizes):
        return parse(source, "test.gutr").run(SIZES | sizes, settings or {}, output)

    return run
