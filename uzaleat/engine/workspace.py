"""Tensors for a plugin that has its own learning rule: it reads them, takes gradients and assigns as it goes."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from uzaleat.engine.device import Device
from uzaleat.engine.weights import find_weights
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator, GraphError, Tensor
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.loops.body import refuse_slots
from uzaleat.graph.ops.creation import ones, zeros
from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.leaves import Input, Parameter, Variable
from uzaleat.graph.ops.updates import assign
from uzaleat.graph.plan import Buffer
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.shapes import DType, fixed_dims, fixed_size, show
from uzaleat.graph.tensor import Array, Node, nodes_behind

_VARIABLE_NUMBERS = itertools.count()


class Workspace:
    """Weights are those of the engine on the same device, and start when they are first used."""

    def __init__(self, device: Device) -> None:
        self.seed = 0
        self.step = 0  # of training, over all the model's runs
        self.cpu_fallbacks = 0  # what a plugin computed on the host, for want of a GPU kernel
        self.weights: dict[str, tuple[int, ...]] = {}  # the shapes of those that have been used here
        self._device = device
        self._evaluator = Evaluator(device.backend)

    def variable(self, shape: Sequence[int], dtype: DType = "float32") -> Tensor:
        """Zeros that stay on the device, and that `upload` and `assign` change."""
        op = Variable(f"variable.{next(_VARIABLE_NUMBERS)}", tuple(shape), dtype)
        weakref.finalize(op, self._device.forget, op.name)
        return op()

    def read(self, tensor: Tensor) -> Array:
        """Runs what the tensor is waiting for, on the variables as they are now."""
        return self.run([tensor], [], [])[0]

    def run(self, results: Sequence[Tensor], variables: Sequence[Tensor], values: Sequence[Tensor]) -> list[Array]:
        """`read` and `assign` in one plan, which shares their work. The results are from before the assignment."""
        self._start_weights([*results, *variables, *values])
        if variables:
            self._device.changed()
            # A result may be a view of one.
            results = [Elementwise("copy")(x) if x.dtype == "float32" else x for x in results]
        return self._evaluator.run(results, assign(variables, values), self._buffer)

    def upload(self, variable: Tensor, values: Array) -> None:
        if np.shape(values) != variable.shape:
            raise GraphError(f"cannot upload values of shape {show(np.shape(values))} to {variable}")
        self.buffer_of(variable).write(np.asarray(values))

    def assign(self, variables: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Computes all the values, and then stores each in its variable or weight."""
        self.run([], variables, values)

    def gradients(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of the one number `loss`, for each of `tensors`; zeros for one that the loss does not depend on."""
        if loss.axis or fixed_size(loss.shape) != 1:
            raise GraphError(f"a gradient is taken of one number, not of shape {show(loss.shape)}; take its mean")
        by_name: dict[str, Sequence[Tensor]] = {}

        def one_node_for_each_name(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            return by_name.setdefault(node.op.name, node.outputs) if isinstance(node.op, Parameter) else None

        self._start_weights([loss, *tensors])
        (loss, *wanted), _ = rewrite([loss, *tensors], [], one_node_for_each_name)
        grads = gradients({loss: ones(loss.shape)}, wanted)
        return [zeros(x.shape) if grad is None else grad for x, grad in zip(wanted, grads, strict=True)]

    @property
    def on_gpu(self) -> bool:
        return hasattr(self._device.backend, "dispatch")

    def dispatch(self, spirv: bytes, variables: Sequence[Tensor], push_constants: bytes, groups: Sequence[int]) -> None:
        """Runs a compute shader's `main`, with the variables as the storage buffers of set 0, from binding 0 on."""
        if not (dispatch := getattr(self._device.backend, "dispatch", None)):
            raise UzaleatError("a shader needs a Vulkan device, and this runs on the CPU; add --gpu or --device")
        dispatch(spirv, [self.buffer_of(variable) for variable in variables], push_constants, tuple(groups))

    def buffer_of(self, variable: Tensor) -> Buffer:
        if not isinstance(variable.node.op, Variable):
            raise GraphError(f"{variable} is a result, and only a variable or a weight can be written")
        self._start_weights([variable])
        return self._buffer(variable)

    def _buffer(self, variable: Tensor) -> Buffer:
        op = variable.node.op
        assert isinstance(op, Variable)
        name = f"weights.{op.name}" if isinstance(op, Parameter) else op.name
        buffer = self._device.variable(name, fixed_dims(variable.shape), variable.dtype)
        if buffer.shape != variable.shape:
            raise GraphError(f"{op.name!r} has shape {show(op.shape)} here, and {show(buffer.shape)} before")
        return buffer

    def _start_weights(self, tensors: Sequence[Tensor]) -> None:
        nodes = nodes_behind(tensor.node for tensor in tensors)
        if any(isinstance(node.op, Input) or node.outputs[0].axis for node in nodes):
            raise GraphError(
                "this tensor belongs to a forward pass, or uses dropout, noise, training_step, is_training or "
                "training_targets, so only the host can run it"
            )
        refuse_slots(nodes)
        for weight in find_weights(nodes):
            self.weights[weight.name] = weight.shape
            if not self._device.holds(weight.variable):
                values = weight.first_values(self.seed, self._evaluator)
                self._device.variable(weight.variable, weight.shape).write(values)
