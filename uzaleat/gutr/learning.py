"""The builtins for a learning rule: gradients, assignment, and the file of named tensors."""

from collections.abc import Sequence

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Parameter
from uzaleat.graph.ops.views import broadcast_to
from uzaleat.graph.tensor import Array, nodes_behind
from uzaleat.gutr import limits
from uzaleat.gutr.diagnostics import quoted
from uzaleat.gutr.tensors import Tensors
from uzaleat.gutr.values import Record, Value, describe, expect
from uzaleat.gutr.weights import Weights, name_of

PATH = "state"  # what `save` and `load` are told; a program never learns a real path


class Learning:
    """Each public method is the builtin of its name."""

    def __init__(self, tensors: Tensors, weights: Weights) -> None:
        self._tensors, self._weights = tensors, weights

    def weights(self, behind: Value = None) -> Record:
        ops = self._weights.declared
        if behind is not None:
            nodes = nodes_behind([expect(behind, Tensor, "`weights` needs a tensor or nothing").node])
            self._tensors.pay_to_walk(len(nodes))
            ops = {node.op.name: node.op for node in nodes if isinstance(node.op, Parameter)}
        found = Record({name: op() for name, op in ops.items()})
        self._tensors.pay_for([*found.fields.values()])
        return found

    def grad(self, loss: Value, params: Value) -> Value:
        self._tensors.require_call("grad")
        loss = expect(loss, Tensor, "the loss is a tensor")
        wanted = self._each(params)
        nodes = nodes_behind(tensor.node for tensor in [loss, *wanted])
        self._tensors.pay_to_walk(len(nodes) * limits.STEPS_PER_COPIED_NODE)
        grads: list[Value] = [*self._weights.gradients(loss, wanted)]
        self._tensors.pay_for(grads)
        if isinstance(params, Record):
            return Record(dict(zip(params.fields, grads, strict=True)))
        return grads if isinstance(params, list) else grads[0]

    def assign(self, params: Value, values: Value) -> None:
        self._tensors.require_call("assign")
        weights = self._each(params)
        if isinstance(params, Record):
            values = [*map(expect(values, Record, "a record of weights takes a record").read, params.fields)]
        given = self._each(values)
        if len(given) != len(weights):
            raise UzaleatError(f"cannot assign {describe(values)} to {describe(params)}")
        for weight, value in zip(weights, given, strict=True):
            _check_assignment(weight, value)
        self._tensors.pay_to_walk(len(nodes_behind(value.node for value in given)))
        self._weights.assign(weights, [broadcast_to(v, w.shape) for w, v in zip(weights, given, strict=True)])

    def progress(self) -> Record:
        call = self._tensors.require_call("progress")
        return Record({"step": self._weights.workspace.step, "sequence": call.sequence})

    def save_tensors(self, path: Value, tensors: Value) -> None:
        file = self._file("save", path)
        named = expect(tensors, Record, "`save_tensors` needs a record of tensors")
        write_tensors(file, dict(zip(named.fields, map(self._tensors.read, self._each(named)), strict=True)))

    def load_tensors(self, path: Value) -> Record:
        arrays = read_tensors(self._file("load", path))
        return Record({name: self._tensors.constant(array) for name, array in arrays.items()})

    def _file(self, function: str, path: Value) -> str:
        call = self._tensors.call
        if not call or call.function != function or not call.file or path != PATH:
            raise UzaleatError(f"`{function}_tensors` works only in `{function}(path)`, on the path that it is given")
        return call.file

    def _each(self, value: Value) -> list[Tensor]:
        items: Sequence[Value] = value if isinstance(value, list) else [value]
        items = [*value.fields.values()] if isinstance(value, Record) else items
        self._tensors.pay_to_walk(len(items))
        return [expect(item, Tensor, "expected a tensor, or a list or record of tensors") for item in items]


def _check_assignment(weight: Tensor, value: Tensor) -> None:
    if (name := name_of(weight)) is None:
        raise UzaleatError(f"only a weight from `param` can be assigned, and this is {describe(weight)} of results")
    if value.shape not in ((), weight.shape) or value.dtype != "float32":
        raise UzaleatError(f"{quoted(name)} holds real numbers of shape {list(weight.shape)}, and cannot take {value}")


def write_tensors(file: str, arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        if name == "__metadata__" or not name.isprintable():
            raise UzaleatError(f"a saved tensor cannot be called {quoted(name)}")
        if np.isnan(array).any():
            raise UzaleatError(f"{quoted(name)} is no longer made of numbers, so nothing was saved; use a lower --lr")
    try:
        save_file({name: np.array(array, order="C") for name, array in arrays.items()}, file)
    except (SafetensorError, OSError) as error:
        raise UzaleatError(f"the tensors could not be written: {error}") from None


def read_tensors(file: str) -> dict[str, Array]:
    try:
        arrays = load_file(file)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two for types that NumPy lacks
        raise UzaleatError(f"the saved tensors cannot be read: {error}") from None
    return {name: array if array.dtype == np.int32 else np.asarray(array, np.float32) for name, array in arrays.items()}
