"""The matmuls of one pass through a model, in each form that its weights can take, for some numbers of tokens.

The weights are too many for any cache, so a few tokens show the speed of memory, and many show that of arithmetic.
"""

import argparse
import statistics
import time

import numpy as np

from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.vulkan import VulkanBackend
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.ops.quantized import QuantizedLayout, quantized_matmul
from uzaleat.graph.ops.views import transpose
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.graph.planner import make_plan

# A layer's matrices as (inputs, outputs), each feeding the next, and the number of layers.
MODELS = {
    "gpt2": ([(768, 2304), (768, 768), (768, 3072), (3072, 768)], 12),
    "smollm2": ([(576, 960), (576, 576), (576, 3072), (1536, 576)], 30),
}
FORMS = ("fp32", "fp32-transposed", "bf16", "int8", "int8-rounded")


class Pass:
    def __init__(self, backend: Backend, model: str, form: str, capacity: int) -> None:
        self.backend, self.form = backend, form
        self.buffers: dict[str, Buffer] = {}
        (shapes, layers), rng = MODELS[model], np.random.default_rng(0)
        self.weights = layers * sum(k * n for k, n in shapes)
        self.x = rng.standard_normal((capacity, shapes[0][0]), np.float32)
        matrices = [self.stored(rng.standard_normal((n, k), np.float32) * k**-0.5) for k, n in shapes]
        x = Input("x", (TOKENS, shapes[0][0]))()
        for (k, n), arrays in zip(shapes * layers, matrices * layers, strict=True):
            x = self.product(x[:, :k], n, [self.variable(values) for values in arrays])
        self.program = backend.load(make_plan([x], [], {TOKENS: capacity}, backend.limits), self.buffers)
        self.bytes = sum(4 * np.prod(buffer.shape) for buffer in self.buffers.values())

    def stored(self, matrix: np.ndarray) -> list[np.ndarray]:
        if self.form.startswith("fp32"):
            return [matrix.T if self.form == "fp32" else matrix]
        return list(QuantizedLayout(self.form[:4], *matrix.shape).pack(matrix).values())

    def variable(self, values: np.ndarray) -> Tensor:
        name = str(len(self.buffers))
        self.buffers[name] = self.backend.allocate(values.shape, values.dtype.name)
        self.buffers[name].write(values)
        return Variable(name, values.shape, values.dtype.name)()

    def product(self, x: Tensor, rows: int, parts: list[Tensor]) -> Tensor:
        if self.form.startswith("fp32"):
            return x @ (parts[0] if self.form == "fp32" else transpose(parts[0]))
        return quantized_matmul(x, QuantizedLayout(self.form[:4], rows, x.shape[1]), parts, self.form == "int8-rounded")

    def seconds(self, tokens: int, budget: float) -> list[float]:
        times: list[float] = []
        while len(times) < 3 or sum(times) < budget:
            began = time.perf_counter()
            self.program.run({"x": self.x[:tokens]}, {TOKENS: tokens})
            times.append(time.perf_counter() - began)
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 256])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", type=int, help="a Vulkan device's index, in place of the CPU")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    parser.add_argument("--best", action="store_true", help="the shortest time, for a busy machine; else the median")
    parser.add_argument("--precision", choices=["fp32", "half"], default="fp32")
    options = parser.parse_args()
    backend = (
        CpuBackend(options.threads, None, options.precision)
        if options.device is None
        else VulkanBackend(options.device, options.precision)
    )
    print(f"{options.model} on {backend.name}\n{'form':16}{'tokens':>7}{'ms':>9}{'GB/s':>8}{'Gop/s':>9}")
    for form in options.forms:
        one = Pass(backend, options.model, form, max(options.tokens))
        for tokens in options.tokens:
            seconds = (min if options.best else statistics.median)(one.seconds(tokens, options.seconds))
            rates = one.bytes / seconds / 1e9, 2 * tokens * one.weights / seconds / 1e9
            print(f"{form:16}{tokens:7}{1000 * seconds:9.2f}{rates[0]:8.1f}{rates[1]:9.1f}", flush=True)


if __name__ == "__main__":
    main()
