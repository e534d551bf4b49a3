"""Calls the functions by which a program trains, generates and saves for itself."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uzaleat.batch import Ids
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Constant, Parameter
from uzaleat.graph.shapes import fixed_size
from uzaleat.gutr import learning
from uzaleat.gutr.diagnostics import error_at
from uzaleat.gutr.interpreter import Interpreter, Returned
from uzaleat.gutr.source import Place
from uzaleat.gutr.tensors import Call
from uzaleat.gutr.values import Builtin, Closure, Record, Scope, Value, describe, is_int, is_number
from uzaleat.gutr.weights import Weights, now

SIGNATURES = {
    "init": "init(config)",
    "train_step": "train_step(input, target, lr)",
    "generate": "generate(prompt, max_tokens, temperature, top_p)",
    "save": "save(path)",
    "load": "load(path)",
}


class FiveFunctions:
    """`places` has those that the program defines."""

    def __init__(self, interpreter: Interpreter, weights: Weights, top: Scope, places: Mapping[str, Place]) -> None:
        self._interpreter, self._weights, self._top, self._places = interpreter, weights, top, places
        self._workspace = weights.workspace
        self._step = self._sequence = 0
        self.stored_by_host: set[str] = set()  # the weights of `forward`

    def init(self, config: Mapping[str, int]) -> None:
        if "init" in self._places:
            self._call(Call("init", [self._workspace.seed]), Record({**config}))

    def train_step(self, input: Ids, target: Ids, lr: float) -> float:
        step = self._workspace.step
        sequence = self._sequence if step == self._step else 0
        self._step, self._sequence = step, sequence + 1
        call = Call("train_step", [self._workspace.seed, step], sequence)
        loss, place = self._call(call, _ids(input), _ids(target), float(lr))
        if not is_number(loss):
            raise error_at(place, f"`train_step` must return its mean loss, one number, not {describe(loss)}")
        return float(loss)

    def generate(self, prompt: Ids, max_tokens: int, temperature: float, top_p: float, seed: int) -> list[int]:
        call = Call("generate", [seed], tokens_left=max_tokens)
        tokens, place = self._call(call, _ids(prompt), max_tokens, float(temperature), float(top_p))
        if not isinstance(tokens, list):
            raise error_at(place, f"`generate` must return a list of the new tokens' ids, not {describe(tokens)}")
        if len(tokens) > max_tokens:
            raise error_at(place, f"`generate` returned {len(tokens):,} tokens, and `max_tokens` is {max_tokens:,}")
        ids = [token for token in tokens if is_int(token) and 0 <= token < 2**31]
        if len(ids) < len(tokens):
            raise error_at(place, "the list that `generate` returns must hold only tokens' ids: ints, 0 or more")
        return ids

    def save(self, file: str) -> None:
        """By default, the weights that the host does not store: an optimiser's moments, say."""
        if "save" in self._places:
            self._call(Call("save", [self._workspace.seed], file=file), learning.PATH)
        else:
            others = {name: op for name, op in self._weights.declared.items() if name not in self.stored_by_host}
            learning.write_tensors(file, {name: self._workspace.read(op()) for name, op in others.items()})

    def load(self, file: str) -> None:
        if "load" in self._places:
            self._call(Call("load", [self._workspace.seed], file=file), learning.PATH)
        else:
            for name, array in learning.read_tensors(file).items():
                self._workspace.upload(self._weights.declare(Parameter(name, array.shape)(), ""), array)

    def _call(self, call: Call, *arguments: Value) -> Returned:
        function, place = self._top.names.get(call.function), self._places[call.function]
        if not isinstance(function, Closure | Builtin):
            raise error_at(place, f"this must be `fn {SIGNATURES[call.function]}`, not {describe(function)}")
        began = now()
        try:
            returned = self._interpreter.call_for_host(function, [*arguments], place, call)
            try:
                return returned._replace(value=self._finish(call, returned.value, began))
            except UzaleatError as error:
                raise self._interpreter.placed(error, returned.place) from None
        finally:
            self._weights.forget()

    def _finish(self, call: Call, result: Value, began: int) -> Value:
        """One plan computes the result, the assignments, and what outlives the call, whose graph would else grow."""
        outliving = [] if call.function == "init" else list(_results_held(self._top, began))
        wanted = [result] if isinstance(result, Tensor) and _is_answer(call, result) else []
        arrays = self._weights.finish([holder[key] for holder, key in outliving] + wanted)
        for (holder, key), array in zip(outliving, arrays, strict=False):
            holder[key] = Constant(array)()
        if not wanted:
            return result
        answer: Value = arrays[-1].item() if call.function == "train_step" else arrays[-1].tolist()
        return answer


def _ids(ids: Ids) -> Tensor:
    return Constant(np.array(ids, np.int32))()


def _is_answer(call: Call, result: Tensor) -> bool:
    if call.function == "train_step":
        return fixed_size(result.shape) == 1
    return call.function == "generate" and len(result.shape) == 1


def _results_held(top: Scope, since: int) -> Iterator[tuple[Any, str | int]]:
    """The dict or list, and the key, of each newly computed tensor that the top level can reach."""
    pending: list[dict[str, Value] | list[Value]] = [top.names]
    seen = set()
    while pending:
        if id(holder := pending.pop()) in seen:
            continue
        seen.add(id(holder))
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            match value:
                case Tensor() if value.node.serial > since and value.node.inputs:
                    yield holder, key
                case list():
                    pending.append(value)
                case Record():
                    pending.append(value.fields)
                case Closure():
                    pending += [scope.names for scope in value.scope.outwards()]
