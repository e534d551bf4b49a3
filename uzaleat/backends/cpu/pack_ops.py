"""Ops from packs within a plan: a C kernel for the pool's threads, or else a pause for the NumPy version."""

import math
from typing import Any

from uzaleat.backends.cpu.library import ffi
from uzaleat.backends.host_memory import HostMemory
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.plan import Instruction


class PackOps:
    """The ops from packs that one program calls."""

    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._kept: list[object] = []  # C points into these
        self._errors: list[BaseException] = []

    def struct(self, instruction: Instruction) -> Any:
        """Its `uz_pack_op`, which other ops lack."""
        if not isinstance(op := instruction.op, PackCall):
            return ffi.NULL
        widths = op.widths([view.shape for view in instruction.inputs])
        fields = self._in_c(op) if op.definition.kernel else self._in_python(op, instruction)
        struct = ffi.new("uz_pack_op *", {"shared": op.shared, "widths": widths, "numbers": op.numbers, **fields})
        self._kept += [fields, struct]
        return struct

    def raise_error(self) -> None:
        """Passes on what stopped a NumPy version, which may be Ctrl-C."""
        if self._errors:
            raise self._errors.pop()

    @staticmethod
    def _in_c(op: PackCall) -> dict[str, object]:
        from uzaleat.backends.pack_kernel import PackKernel  # which takes over the signals of a crash

        kernel = PackKernel(op)
        return {
            "sequence_kernel" if op.sequence else "kernel": kernel.function,
            "running": kernel.running,
            "blame": kernel.blame,
        }

    def _in_python(self, op: PackCall, instruction: Instruction) -> dict[str, object]:
        arrays, errors = [*map(self._memory.array, instruction.views)], self._errors

        def run(rows: int, segments: int) -> bool:
            tokens = rows // math.prod(arrays[-1].shape[1:-1])
            *inputs, result = (
                x[: segments if view.axis == SEGMENTS else tokens] if view.axis else x
                for x, view in zip(arrays, instruction.views, strict=True)
            )
            result[...] = op.result(*inputs)
            return True

        def keep(kind: object, error: BaseException, traceback: object) -> None:
            errors.append(error)

        return {"in_python": ffi.callback("int(int64_t, int64_t)", run, error=False, onerror=keep)}
