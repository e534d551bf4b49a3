"""What the host can ask of a running model, whatever its language and whoever does its arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self

from uzaleat.batch import Batch
from uzaleat.engine import Additions, Diagnosis, Engine
from uzaleat.engine.quantization import Quantized
from uzaleat.engine.trace import Result
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.options import Setting
from uzaleat.plugins.decoding import Pair, Reader
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.plugins.plugin import Plugin
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource


class Runtime(Protocol):
    """Made by `open_runtime`. Its plugin can be configured and described at once; all else needs `start`."""

    source: PluginSource
    plugin: Plugin
    backend: Backend
    metrics: Metrics
    another: Callable[[], "Runtime"]  # starts a second instance, with the same weights

    has_optimizer: bool  # the host's optimiser takes its steps; else it has a learning rule of its own
    takes_batches: bool  # else it learns from one sequence at a time, and from every token of it
    takes_seed: bool
    can_score: bool
    can_stream: bool  # it gives logits, so the host can sample; else it writes a whole reply at once

    sizes: Sizes
    context: int  # in use; a pretrained model may run at less than its own
    reach: int  # the tokens that it can read in decoding
    reader: Reader
    parameters: int | None  # a plugin that keeps its own weights does not tell
    grad_norm: float | None  # of the last step, before clipping

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def close(self) -> None:
        """Left undone, it happens when the runtime is collected, or when Python exits."""

    def start(
        self,
        sizes: Sizes,
        settings: Mapping[str, Setting],
        seed: int,
        additions: Additions | None = None,
        step: int = 0,
    ) -> None:
        """Its earlier runs took `step` steps. An engine's weights get no values here: they are loaded or drawn next."""

    def start_from_own_file(self, path: Path, sizes: Sizes) -> None:
        """As the C++ uzaLEAT did: the plugin gets no model_init, and takes its sizes from its file."""

    def seed(self, seed: int) -> None: ...

    def use_context(self, context: int) -> None: ...

    def require_engine(self, purpose: str) -> Engine:
        """For LoRA, quantization and the like, which cannot be done behind the back of a plugin's own functions."""

    def step(self, batch: Batch, rate: float) -> float:
        """Learns from a batch, and returns its mean loss."""

    def losses(self, batch: Batch) -> Reals:
        """The cross-entropy of each token; zero where it is not scored."""

    def diagnose(self, batch: Batch, training: bool) -> Diagnosis | None:
        """The op that keeps the batch's loss or gradients from being finite, if the host can find one."""

    def outputs(self, name: Result, batch: Batch) -> Reals:
        """The forward pass's `hidden` states or option `scores` for each token, or its `logits` for each target."""

    def generate(
        self, prompt: Sequence[int], max_tokens: int, temperature: float, top_p: float, seed: int
    ) -> list[int]:
        """A whole reply, from the plugin's own model_generate."""

    def prepare_decoding(self) -> None:
        """Builds what decoding needs, so that the first token's time is its own."""

    def pair(self) -> Pair:
        """Reads two texts side by side, for guidance."""

    def buffers(self, with_optimizer: bool) -> dict[str, Buffer]:
        """The tensors that the host saves for it, by their names in a model file."""

    def quantized(self) -> dict[str, Quantized]:
        """How those of its weights are held that are not in fp32."""

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of its forward pass, and then any others that its own functions have used so far."""


def missing_extensions(runtime: Runtime, in_training: bool = False) -> dict[str, str]:
    """What a decoder goes without, for each hook that neither its plugin nor the engine has."""
    plugin = runtime.plugin
    defaults = (
        "the host chooses its sizes and rate" if plugin.is_forward_pass else "it gets the defaults of the C++ uzaLEAT"
    )
    costs = {
        "model_train_batch": (
            runtime.takes_batches,
            "it gets one sequence at a time, and learns prompts as well as answers",
        ),
        "model_score": (runtime.can_score, "there is no validation loss, and no eval"),
        "model_seed": (runtime.takes_seed, "--seed fixes only the order of the data"),
    }
    if not in_training:
        costs |= {
            "model_logits": (
                runtime.can_stream,
                "replies do not stream, and only --temperature, --top-p and --stop steer them",
            ),
            "model_describe": (False, f"{defaults}, and it has no settings"),
            "model_set": (False, "--set is refused"),
            "model_forward": (False, "the host cannot supply its gradients, its optimiser or its decoding"),
        }
    return {hook: cost for hook, (has, cost) in costs.items() if not (has or hook in plugin or plugin.masked)}
