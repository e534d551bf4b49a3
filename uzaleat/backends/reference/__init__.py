"""The NumPy backend. It is slow, and it defines what every other backend must compute."""

from collections.abc import Mapping, Sequence

import numpy as np

from uzaleat.backends.host_memory import HostBuffer, HostMemory
from uzaleat.graph.loops.kernels import Put, Repeat, Take
from uzaleat.graph.plan import Buffer, Instruction, Limits, Pause, Plan, Precision
from uzaleat.graph.shapes import Axis, DType
from uzaleat.graph.tensor import Array, ShapedOp
from uzaleat.system.memory import machine_memory


class _ReferenceProgram:
    def __init__(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer]) -> None:
        self._instructions = plan.instructions
        self._memory = HostMemory(plan, variables, scratch)

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        self._memory.feed(feeds)
        with np.errstate(all="ignore"):
            for instruction in self._instructions:
                self._execute(instruction, counts)
        return self._memory.results(counts)

    def _execute(self, instruction: Instruction, counts: Mapping[Axis, int], turn: int = 0) -> None:
        arrays = [
            self._memory.array(view)[: view.live_shape(counts)[0]] if view.axis else self._memory.array(view)
            for view in instruction.views
        ]
        inputs, outputs = arrays[: len(instruction.inputs)], arrays[len(instruction.inputs) :]
        op = instruction.op
        if isinstance(op, Pause):
            op.turn(counts)
            return
        if isinstance(op, Repeat):
            for inner_turn in op.turns:
                for inner in op.instructions:
                    self._execute(inner, counts, inner_turn)
            return
        if isinstance(op, Take | Put):
            whole, share = (*inputs, *outputs) if isinstance(op, Take) else (*outputs, *inputs)
            in_whole = whole[turn * len(share) :][: len(share)]
            np.copyto(*((share, in_whole) if isinstance(op, Take) else (in_whole, share)))
            return
        if isinstance(op, ShapedOp):
            op = op.with_shape(outputs[0].shape)
        try:
            results = op.reference(*inputs)
        except IndexError:
            raise instruction.index_error() from None
        for output, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
            output[...] = output + result if instruction.accumulate else result


class ReferenceBackend:
    name = "reference"
    precision: Precision = "fp32"
    gpu_calls = cpu_fallbacks = 0

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits(memory_bytes=machine_memory().installed)

    def avoid_fp16(self) -> None:
        """It has none."""

    def prefer_int8(self) -> bool:
        return False

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> HostBuffer:
        return HostBuffer.of_zeros(shape, dtype)

    def hold(self, values: Array) -> HostBuffer:
        return HostBuffer(values)

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> _ReferenceProgram:
        return _ReferenceProgram(plan, variables, scratch)

    def extra_bytes(self, plan: Plan) -> int:
        return 0
