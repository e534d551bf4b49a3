"""The builtins that work on a tensor's values, on the host: reading, linear algebra and chance."""

import math

import numpy as np

from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS, Tensor
from uzaleat.graph.ops.dropout import normal_from
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array
from uzaleat.gutr import limits
from uzaleat.gutr.interpreter import Interpreter
from uzaleat.gutr.values import Value, describe, expect, is_int, is_number
from uzaleat.sampling import Sampler
from uzaleat.system.signals import call_interruptibly


class Numerics:
    """Each public method is the builtin of its name."""

    def __init__(self, interpreter: Interpreter, workspace: Workspace) -> None:
        self._interpreter, self._workspace = interpreter, workspace
        self._tensors, self._budget = interpreter.tensors, interpreter.budget

    def values(self, x: Value) -> Value:
        tensor = expect(x, Tensor, "`values` needs a tensor")
        limits.check_length(fixed_size(tensor.shape))
        return self._interpreter.foreign.from_python(self._tensors.read(tensor).tolist())

    def keep(self, x: Value) -> Tensor:
        return self._tensors.constant(self._tensors.read(expect(x, Tensor, "`keep` needs a tensor")))

    def token_ids(self, ids: Value) -> Tensor:
        items = expect(ids, list, "`token_ids` needs a list")
        if not items:
            raise UzaleatError("`token_ids` needs at least one id, since no tensor is empty")
        self._budget.spend(len(items))
        for item in items:
            if not is_int(item) or not 0 <= item < 2**31:
                raise UzaleatError(f"a token's id is an int, 0 or more, not {describe(item)}")
        return self._tensors.constant(np.array(items, np.int32))

    def solve(self, a: Value, b: Value) -> Tensor:
        a, b = (expect(each, Tensor, "`solve` needs two tensors") for each in (a, b))
        if len(b.shape) not in (1, 2) or a.shape != b.shape[:1] * 2:
            raise UzaleatError(f"`solve` takes [N, N] and [N] or [N, M], not {list(a.shape)} and {list(b.shape)}")
        matrix, sides = self._for_algebra(a), self._for_algebra(b)
        self._count_fallback()
        try:
            return self._real(call_interruptibly(lambda: np.linalg.solve(matrix, sides)))
        except np.linalg.LinAlgError:
            raise UzaleatError("this matrix is singular. Add a little to its diagonal") from None

    def svd(self, a: Value) -> list[Value]:
        if not isinstance(a, Tensor) or len(a.shape) != 2:
            raise UzaleatError(f"`svd` needs a matrix, not {describe(a)}")
        matrix = self._for_algebra(a, limits.SOLVES_PER_SVD)
        self._count_fallback()
        return [self._real(part) for part in call_interruptibly(lambda: np.linalg.svd(matrix, full_matrices=False))]

    def random_normal(self, shape: Value) -> Tensor:
        return self._real(self._tensors.chance().standard_normal(self._shape(shape), np.float32))

    def random_uniform(self, shape: Value) -> Tensor:
        return self._real(self._tensors.chance().random(self._shape(shape), np.float32))

    def sample_token(self, logits: Value, temperature: Value = 1.0, top_p: Value = 1.0) -> int:
        if not isinstance(logits, Tensor) or len(logits.shape) != 1:
            raise UzaleatError(f"`sample_token` needs one token's logits [V], as in `x[-1]`, not {describe(logits)}")
        if not (is_number(temperature) and is_number(top_p) and temperature >= 0 and 0 < top_p <= 1):
            raise UzaleatError("`temperature` is a number, 0 or more, and `top_p` is above 0 and at most 1")
        sampler = Sampler(temperature, top_p, seed=int(self._tensors.chance().integers(2**63)))
        token = sampler.draw(np.asarray(self._tensors.read(logits), np.float32))
        if (call := self._tensors.call) and call.tokens_left:
            call.tokens_left -= 1
            self._budget.refill()
        return token

    # The op table's functions that ask the engine. In a call that the engine has no part in, they are answered here.

    def dropout(self, x: Value, rate: Value) -> Tensor:
        dropped: Tensor = FUNCTIONS["dropout"](x, rate)
        return dropped if dropped is x else self._drawn(dropped)

    def rand_like(self, x: Value) -> Tensor:
        return self._drawn(FUNCTIONS["rand_like"](x))

    def randn_like(self, x: Value) -> Tensor:
        x = expect(x, Tensor, "`randn_like` needs a tensor")
        return self._paid(normal_from(self.rand_like(x), self.rand_like(x)))

    def training_step(self) -> Tensor:
        call = self._tensors.call
        return self._real(np.array(self._workspace.step)) if call else self._paid(FUNCTIONS["training_step"]())

    def is_training(self) -> Tensor:
        call = self._tensors.call
        return self._real(np.array(call.function == "train_step")) if call else self._paid(FUNCTIONS["is_training"]())

    def training_targets(self, ahead: Value = 0) -> Tensor:
        if call := self._tensors.call:
            advice = "; use its argument `target`" * (call.function == "train_step")
            raise UzaleatError(
                f"`training_targets` works where the host runs `forward`, not in `{call.function}`{advice}"
            )
        return self._paid(FUNCTIONS["training_targets"](ahead))

    def _drawn(self, y: Tensor) -> Tensor:
        op, (x, _) = y.node.op, y.node.inputs
        if not (call := self._tensors.call):
            return self._paid(y)
        seeds = self._tensors.chance().integers(2**31, size=3, dtype=np.int32)
        steady = None if call.function == "train_step" else op.for_inference([x], None)
        return self._paid(op(x, self._tensors.constant(seeds)) if steady is None else steady)

    def _paid(self, tensor: Tensor) -> Tensor:
        self._tensors.pay_for(tensor)
        return tensor

    def _real(self, array: Array) -> Tensor:
        with np.errstate(over="ignore"):
            return self._tensors.constant(np.asarray(array, np.float32))

    def _shape(self, shape: Value) -> list[int]:
        lengths = expect(shape, list, "a shape is a list")
        if not all(map(is_int, lengths)):
            raise UzaleatError("a random tensor's shape is a list of ints")
        limits.check_elements(fixed_size(FUNCTIONS["zeros"](lengths).shape))
        return lengths

    def _for_algebra(self, tensor: Tensor, solves: int = 1) -> Array:
        elements = fixed_size(tensor.shape)
        limits.check_elements(elements)
        self._budget.spend(solves * elements * math.isqrt(elements) // limits.ALGEBRA_PER_STEP)
        array = self._tensors.read(tensor).astype(np.float64)
        if not np.isfinite(array).all():
            raise UzaleatError(f"{describe(tensor)} here holds numbers that are not finite")
        return array

    def _count_fallback(self) -> None:
        self._workspace.cpu_fallbacks += self._workspace.on_gpu
