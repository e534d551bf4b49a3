"""A shared library as a plugin: each hook calls the C function of its name."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from uzaleat.batch import Ids
from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.plugins.native.abi import ffi
from uzaleat.plugins.native.host_table import HostTable
from uzaleat.plugins.native.library import Library

_INTS, _FLOATS = ffi.typeof("int[]"), ffi.typeof("float[]")


def _text(pointer: Any) -> str | None:
    return cast(bytes, ffi.string(pointer)).decode(errors="replace") if pointer else None


def _ints(array: Ids) -> Any:
    return ffi.from_buffer(_INTS, array.data)


def native_plugin(path: Path, name: str, threads: int | None) -> SimpleNamespace:
    """An object with a hook for each function that the library exports."""
    library = Library(path, name)
    if threads:
        library.use_threads(threads)
    calls = _Calls(library)
    return SimpleNamespace(**{function: getattr(calls, function) for function in library.functions})


class _Calls:
    def __init__(self, library: Library) -> None:
        self._c = library.functions
        self._metrics: Any = ffi.new("ModelMetrics *")
        self._table: HostTable | None = None

    def _copy_metrics(self, metrics: Metrics) -> None:
        c = self._metrics
        metrics.step, metrics.loss, metrics.ppl, metrics.fl_updates = c.step, c.loss, c.ppl, c.fl_updates
        metrics.gpu_calls, metrics.cpu_fallbacks = c.gpu_calls, c.cpu_fallbacks
        metrics.custom_info = _text(c.custom_info) or ""  # as an array, it is read no further than its end
        if self._table:
            self._table.raise_interrupt()

    def model_init(
        self,
        hidden_size: int,
        num_layers: int,
        vocab_size: int,
        context_size: int,
        tt_rank: int,
        num_experts: int,
        window_size: int,
        update_interval: int,
    ) -> None:
        self._c["model_init"](
            hidden_size, num_layers, vocab_size, context_size, tt_rank, num_experts, window_size, update_interval
        )

    def model_train_step(self, input: Ids, target: Ids, seq_len: int, learning_rate: float, metrics: Metrics) -> float:
        loss: float = self._c["model_train_step"](_ints(input), _ints(target), seq_len, learning_rate, self._metrics)
        self._copy_metrics(metrics)
        return loss

    def model_generate(
        self, prompt: Ids, prompt_len: int, output: Ids, max_tokens: int, temperature: float, top_p: float
    ) -> int:
        return int(self._c["model_generate"](_ints(prompt), prompt_len, _ints(output), max_tokens, temperature, top_p))

    def model_save(self, path: str) -> None:
        self._c["model_save"](bytes(Path(path)))

    def model_load(self, path: str) -> None:
        self._c["model_load"](bytes(Path(path)))

    def model_cleanup(self) -> None:
        self._c["model_cleanup"]()

    def model_get_tokenizer_size(self) -> int:
        return int(self._c["model_get_tokenizer_size"]())

    def model_get_tokenizer_data(self, buffer: NDArray[np.uint8], size: int) -> None:
        self._c["model_get_tokenizer_data"](ffi.from_buffer(buffer.data), size)

    def model_load_holdout(self, path: str) -> None:
        self._c["model_load_holdout"](bytes(Path(path)))

    def model_abi_version(self) -> int:
        return int(self._c["model_abi_version"]())

    def model_last_error(self) -> str | None:
        if self._table:
            self._table.raise_interrupt()
        return _text(self._c["model_last_error"]())

    def model_seed(self, seed: int) -> None:
        self._c["model_seed"](seed)

    def model_describe(self) -> Any:
        text = _text(self._c["model_describe"]())
        try:
            return json.loads(text or "{}")
        except ValueError as error:
            raise UzaleatError(f"it gave text that is not JSON ({error})") from error

    def model_set(self, name: str, value: str) -> None:
        self._c["model_set"](name.encode(errors="replace"), value.encode(errors="replace"))

    def model_train_batch(
        self, input: Ids, target: Ids, bounds: Ids, segments: int, learning_rate: float, metrics: Metrics
    ) -> float:
        arrays = map(_ints, (input, target, bounds))
        loss: float = self._c["model_train_batch"](*arrays, segments, learning_rate, self._metrics)
        self._copy_metrics(metrics)
        return loss

    def model_score(self, input: Ids, target: Ids, bounds: Ids, segments: int, losses: Reals) -> None:
        self._c["model_score"](*map(_ints, (input, target, bounds)), segments, ffi.from_buffer(_FLOATS, losses.data))

    def model_logits(self, tokens: Ids, count: int, position: int, logits: Reals) -> None:
        self._c["model_logits"](_ints(tokens), count, position, ffi.from_buffer(_FLOATS, logits.data))

    def model_get_weight_count(self) -> int:
        return int(self._c["model_get_weight_count"]())

    def model_get_weights(self, weights: Reals, count: int) -> None:
        self._c["model_get_weights"](ffi.from_buffer(_FLOATS, weights.data), count)

    def model_set_weights(self, weights: Reals, count: int) -> None:
        self._c["model_set_weights"](ffi.from_buffer(_FLOATS, weights.data), count)

    def model_attach(self, host: Workspace) -> None:
        self._table = HostTable(host)
        self._c["model_attach"](self._table.struct)

    def model_forward(self, tokens: Tensor, extra_loss: list[Tensor]) -> Tensor | None:
        if not (table := self._table):
            raise UzaleatError("it needs the host table, so the plugin must also export model_attach")
        extra = ffi.new("UzTensor *")
        logits = self._c["model_forward"](table.lend(tokens), extra)
        table.raise_interrupt()
        if not logits and table.last_error and "model_last_error" not in self._c:
            raise UzaleatError(table.last_error)
        extra_loss += [table.tensor(extra[0])] if extra[0] else []
        return table.tensor(logits) if logits else None
