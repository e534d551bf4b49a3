"""The host table: the host's tensors, as C functions that a native plugin calls."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS, TOKENS, Axis, Tensor
from uzaleat.graph.ops.leaves import Constant, as_tensor
from uzaleat.graph.packs.functions import find_function
from uzaleat.graph.plan import ITEM_BYTES
from uzaleat.graph.shapes import Dim, DType, check_shape, fixed_size
from uzaleat.plugins.native.abi import constants as c
from uzaleat.plugins.native.abi import ffi

_DTYPES: dict[int, DType] = {c.UZ_FLOAT32: "float32", c.UZ_INT32: "int32"}


def _text(pointer: Any) -> str:
    return cast(bytes, ffi.string(pointer)).decode(errors="replace")


def _items(pointer: Any, count: int) -> list[Any]:
    if count < 0 or (count and not pointer):
        raise UzaleatError(f"expected {count} items, behind a pointer that is not null")
    return [pointer[index] for index in range(count)]


def _bytes(pointer: Any, size: int) -> bytes:
    return bytes(ffi.buffer(pointer, size)) if pointer else b""


def _dims(pointer: Any, count: int) -> list[Dim]:
    return [TOKENS if length == c.UZ_TOKENS else length for length in _items(pointer, count)]


class HostTable:
    """`struct` has a function for each of this class's methods that UzHost names.

    A created variable is a constant until it is first assigned. So the ids that a plugin uploads on every step are a
    plan's inputs, and the plan is built once.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._tensors: dict[int, Tensor] = {}
        self._created: set[int] = set()  # those that are still constants
        self._handles = itertools.count(1)
        self._error = ffi.new("char[]", b"")
        self._interrupt: BaseException | None = None
        self.struct: Any = ffi.new("UzHost *", {"size": ffi.sizeof("UzHost")})
        self._callbacks = {}
        for name, field in ffi.typeof("UzHost").fields[1:]:
            function = (lambda: self._error) if name == "last_error" else self._with_status(getattr(self, name))
            self._callbacks[name] = ffi.callback(field.type, function)
            setattr(self.struct, name, self._callbacks[name])

    def _with_status(self, method: Callable[..., None]) -> Callable[..., int]:
        def call(*arguments: object) -> int:
            try:
                method(*arguments)
            except BaseException as error:  # nothing may unwind through C
                self._interrupt = self._interrupt or (None if isinstance(error, Exception) else error)
                reason = str(error) if isinstance(error, UzaleatError) else f"{method.__name__}: {error!r}"
                self._error = ffi.new("char[]", reason.encode(errors="replace"))
                return int(c.UZ_FAILED)
            return int(c.UZ_OK)

        return call

    def raise_interrupt(self) -> None:
        """Passes on a Ctrl-C that arrived within a call from the plugin."""
        interrupt, self._interrupt = self._interrupt, None
        if interrupt:
            raise interrupt

    @property
    def last_error(self) -> str:
        return _text(self._error)

    def lend(self, tensor: Tensor) -> int:
        handle = next(self._handles)
        self._tensors[handle] = tensor
        return handle

    def tensor(self, handle: int) -> Tensor:
        if handle not in self._tensors:
            raise UzaleatError(f"tensor {handle} does not exist: it was never made, or has been released")
        return self._tensors[handle]

    def _bytes_of(self, tensor: Tensor, data: Any, size: int) -> Any:
        if size != (expected := fixed_size(tensor.shape) * ITEM_BYTES) or not data:
            raise UzaleatError(f"{tensor} takes {expected:,} bytes, and the plugin gave {size if data else 0:,}")
        return np.frombuffer(ffi.buffer(data, size), tensor.dtype)

    def _on_device(self, handle: int) -> Tensor:
        tensor = self.tensor(handle)
        if handle in self._created and isinstance(constant := tensor.node.op, Constant):
            self._tensors[handle] = self._workspace.variable(constant.array.shape, tensor.dtype)
            self._workspace.upload(self._tensors[handle], constant.array)
            self._created.remove(handle)
        return self._tensors[handle]

    def _argument(self, value: Any) -> object:
        readers: dict[int, Callable[[], object]] = {
            c.UZ_NIL: lambda: None,
            c.UZ_BOOL: lambda: bool(value.integer),
            c.UZ_INT: lambda: value.integer,
            c.UZ_REAL: lambda: value.real,
            c.UZ_TEXT: lambda: _text(value.text),
            c.UZ_TENSOR: lambda: self.tensor(value.tensor),
            c.UZ_INTS: lambda: _dims(value.ints, value.count),
            c.UZ_LIST: lambda: [self._argument(item) for item in _items(value.items, value.count)],
        }
        if value.kind not in readers:
            raise UzaleatError(f"an argument has the unknown kind {value.kind}")
        return readers[value.kind]()

    def create(self, shape: Any, rank: int, dtype: int, result: Any) -> None:
        lengths = tuple(_items(shape, rank))
        check_shape(lengths)
        if dtype not in _DTYPES:
            raise UzaleatError(f"the dtype must be UZ_FLOAT32 or UZ_INT32, not {dtype}")
        result[0] = self.lend(Constant(np.zeros(lengths, _DTYPES[dtype]))())
        self._created.add(result[0])

    def upload(self, handle: int, data: Any, size: int) -> None:
        tensor = self.tensor(handle)
        values = self._bytes_of(tensor, data, size).reshape([n for n in tensor.shape if isinstance(n, int)])
        if handle in self._created:
            self._tensors[handle] = Constant(values.copy())()
        else:
            self._workspace.upload(tensor, values)

    def read(self, handle: int, data: Any, size: int) -> None:
        values = self._workspace.read(tensor := self.tensor(handle))
        self._bytes_of(tensor, data, size)[:] = values.reshape(-1)

    def release(self, handle: int) -> None:
        self.tensor(handle)
        del self._tensors[handle]
        self._created.discard(handle)

    def shape(self, handle: int, shape: Any, rank: Any, dtype: Any) -> None:
        tensor = self.tensor(handle)
        for axis, length in enumerate(tensor.shape):
            shape[axis] = c.UZ_TOKENS if isinstance(length, Axis) else length
        rank[0], dtype[0] = len(tensor.shape), list(_DTYPES.values()).index(tensor.dtype)

    def op(self, name: Any, arguments: Any, count: int, results: Any, result_count: Any) -> None:
        name, values = _text(name), _items(arguments, count)
        if name == "shape" or not (function := find_function(name)):
            raise UzaleatError(f"there is no op called {name!r}")
        positional = [self._argument(value) for value in values if not value.name]
        named = {_text(value.name): self._argument(value) for value in values if value.name}
        try:
            inspect.signature(function).bind(*positional, **named)
        except TypeError as error:
            raise UzaleatError(f"{name}: {error}") from error
        made = function(*positional, **named)
        tensors = made if isinstance(made, list) else [as_tensor(made)]
        if len(tensors) > result_count[0]:
            raise UzaleatError(f"{name} gives {len(tensors)} results, and there is room for {result_count[0]}")
        result_count[0] = len(tensors)
        results[0 : len(tensors)] = map(self.lend, tensors)

    def gradients(self, loss: int, handles: Any, count: int, results: Any) -> None:
        tensors = [self.tensor(handle) for handle in _items(handles, count)]
        results[0:count] = map(self.lend, self._workspace.gradients(self.tensor(loss), tensors))

    def assign(self, variables: Any, values: Any, count: int) -> None:
        tensors = [self.tensor(handle) for handle in _items(values, count)]
        self._workspace.assign([self._on_device(handle) for handle in _items(variables, count)], tensors)

    def on_gpu(self, result: Any) -> None:
        result[0] = self._workspace.on_gpu

    def dispatch(
        self, spirv: Any, spirv_bytes: int, variables: Any, count: int, push: Any, push_bytes: int, groups: Any
    ) -> None:
        code, constants = _bytes(spirv, spirv_bytes), _bytes(push, push_bytes)
        tensors = [self._on_device(handle) for handle in _items(variables, count)]
        self._workspace.dispatch(code, tensors, constants, _items(groups, 3))

    def scan(
        self,
        step: Any,
        context: Any,
        states: Any,
        state_count: int,
        inputs: Any,
        input_count: int,
        outputs: Any,
        room: Any,
    ) -> None:
        def traced(state: list[Tensor], items: list[Tensor]) -> list[list[Tensor]]:
            results = ffi.new("UzTensor[]", state_count + room[0])
            count = step(context, [self.lend(x) for x in (*state, *items)], results, len(results))
            if not state_count < count <= len(results):
                raise UzaleatError(
                    "scan: the step failed" if count < 0 else "scan: the step must give states and outputs"
                )
            tensors = [self.tensor(handle) for handle in results[0:count]]
            for handle in set(results[0:count]):
                self.release(handle)
            return [tensors[:state_count], tensors[state_count:]]

        given = (
            [self.tensor(handle) for handle in _items(*part)] for part in ((states, state_count), (inputs, input_count))
        )
        made = FUNCTIONS["scan"](traced, *given)
        room[0] = len(made)
        outputs[0 : len(made)] = map(self.lend, made)
