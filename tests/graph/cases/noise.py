"""The ops that draw at random."""

from tests.graph.cases.table import (
    case,
    f,
    real,
)
from uzaleat.graph import TOKENS as T

for width in [1, 19, 2003]:
    case(f"dropout of width {width}", lambda x: f.dropout(x, 0.3), real(T, width))
case("dropout of a weight", lambda x: f.dropout(f.transpose(x), 0.9), real(19, 7))
