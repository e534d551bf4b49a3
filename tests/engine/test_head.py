from tests.engine.samples import built_in
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine.head import PICKED, for_picked_tokens
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.tensor import nodes_behind


def test_a_few_tokens_are_picked_right_after_the_last_attention():
    logits = built_in("gpt2", ReferenceBackend()).trace._result("logits")

    def matmuls_on_picked(result):
        axes = [node.outputs[0].axis for node in nodes_behind([result.node]) if isinstance(node.op, Matmul)]
        return len(axes), axes.count(PICKED)

    total, _ = matmuls_on_picked(logits)
    assert matmuls_on_picked(for_picked_tokens(logits)) == (total, 1)
    assert matmuls_on_picked(for_picked_tokens(logits, few=True)) == (total, 4)
