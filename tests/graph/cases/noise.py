"""The ops that draw at random, and the functions by which a forward pass knows of its training."""

from tests.graph.cases.table import (
    case,
    f,
    ids,
    real,
)
from uzaleat.graph import TOKENS as T
from uzaleat.graph.rewrite import rewrite

for width in [1, 19, 2003]:
    case(f"dropout of width {width}", lambda x: f.dropout(x, 0.3), real(T, width))
    case(f"uniform noise of width {width}", lambda x: x * f.rand_like(x), real(T, width))
case("dropout of a weight", lambda x: f.dropout(f.transpose(x), 0.9), real(19, 7))
case("normal noise like a view", lambda x: f.transpose(x) + f.randn_like(f.transpose(x)), real(T, 5, 7))
case("noise like a weight, and like one number", lambda x: x * f.rand_like(x) * f.rand_like(x[0, 0]), real(19, 7))


def of_training(x, step, flag, targets):
    """The operands stand for what the engine gives."""
    given = {"training_step": step, "is_training": flag, "targets.1": targets}
    y = f.log_metric("x", x) * f.training_step() + f.is_training() * f.training_targets(1)

    def fed(node, inputs):
        return None if inputs else [given.get(node.op.name, node.outputs[0])]

    return rewrite([y], [], fed)[0]


case("the step, the mode and the targets", of_training, real(T), real(), real(), ids(T, below=9))
