"""The hooks. Each has the name and the arguments of its C function; pointers are NumPy arrays.

sdk/include/uzaleat.h specifies them. An implementation needs no decorator, and names only the arguments that it wants.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pluggy
from numpy.typing import NDArray

from uzaleat.batch import Ids
from uzaleat.engine import Workspace
from uzaleat.graph import ForwardResult, Tensor

PROJECT = "uzaleat"
hookspec = pluggy.HookspecMarker(PROJECT)

Reals = NDArray[np.float32]


@dataclass
class Metrics:
    """Kept between calls. What a plugin puts here is shown while it trains."""

    step: int = 0
    loss: float = 0.0
    ppl: float = 0.0
    fl_updates: int = 0
    gpu_calls: int = 0
    cpu_fallbacks: int = 0
    custom_info: str = ""

    def summary(self) -> str:
        """What the host does not show already."""
        counts = [
            f"{name} {count:,}" for name in ("fl_updates", "gpu_calls", "cpu_fallbacks") if (count := vars(self)[name])
        ]
        return "  ".join([f"ppl {self.ppl:.4g}"] * bool(self.ppl) + counts + str(self.custom_info).splitlines())


@hookspec
def model_init(
    hidden_size: int,
    num_layers: int,
    vocab_size: int,
    context_size: int,
    tt_rank: int,
    num_experts: int,
    window_size: int,
    update_interval: int,
) -> None:
    """Makes a fresh model of these sizes."""


@hookspec(firstresult=True)
def model_train_step(input: Ids, target: Ids, seq_len: int, learning_rate: float, metrics: Metrics) -> float | None:
    """Learns from one sequence, and returns its mean loss per token."""


@hookspec(firstresult=True)
def model_generate(
    prompt: Ids, prompt_len: int, output: Ids, max_tokens: int, temperature: float, top_p: float
) -> int | None:
    """Writes the continuation to `output`, and returns how many tokens it has."""


@hookspec
def model_save(path: str) -> None:
    """Writes the model's state to a file, in any format."""


@hookspec
def model_load(path: str) -> None:
    """Reads what `model_save` wrote."""


@hookspec
def model_cleanup() -> None:
    """Runs once, last."""


@hookspec(firstresult=True)
def model_get_tokenizer_size() -> int | None:
    """The bytes of the tokenizer that a file of the plugin's own format holds; 0 for none."""


@hookspec
def model_get_tokenizer_data(buffer: NDArray[np.uint8], size: int) -> None:
    """Writes that tokenizer to `buffer`."""


@hookspec
def model_load_holdout(path: str) -> None:
    """Is given the held-out records, as JSONL."""


@hookspec(firstresult=True)
def model_abi_version() -> int | None:
    """The version of the ABI that the plugin was written for."""


@hookspec(firstresult=True)
def model_last_error() -> str | None:
    """Why the last call failed. A Python plugin simply raises."""


@hookspec
def model_attach(host: Workspace) -> None:
    """Is given the host's tensors, for a learning rule of its own."""


@hookspec(firstresult=True)
def model_describe() -> dict[str, Any] | None:
    """`{"settings": {name: value}, "defaults": {name: number}}`. It is asked before `model_init`, and again after."""


@hookspec
def model_set(name: str, value: str) -> None:
    """Changes a setting, before `model_init`. A name that the model does not know is to be ignored."""


@hookspec
def model_seed(seed: int) -> None:
    """Seeds the model's randomness."""


@hookspec(firstresult=True)
def model_forward(tokens: Tensor, extra_loss: list[Tensor]) -> Tensor | ForwardResult | None:
    """Builds the logits [tokens, vocabulary]. The host traces it once, and supplies the hooks that follow from it.

    What is appended to `extra_loss`, one number each, is added to the loss in training.
    """


@hookspec(firstresult=True)
def model_train_batch(
    input: Ids, target: Ids, bounds: Ids, segments: int, learning_rate: float, metrics: Metrics
) -> float | None:
    """Takes one step on a packed batch, and returns the mean loss of its targets.

    Sequence i is tokens `bounds[i]` to `bounds[i + 1]`. A target of -1 is not scored.
    """


@hookspec
def model_score(input: Ids, target: Ids, bounds: Ids, segments: int, losses: Reals) -> None:
    """Writes each scored token's loss to its place in `losses`, and learns nothing."""


@hookspec
def model_logits(tokens: Ids, count: int, position: int, logits: Reals) -> None:
    """Reads tokens and writes the next one's logits. `position` is 0 to start afresh, else the count read so far."""


@hookspec(firstresult=True)
def model_get_weight_count() -> int | None:
    """How many floats the ranks of a cluster average."""


@hookspec
def model_get_weights(weights: Reals, count: int) -> None:
    """Writes them to `weights`."""


@hookspec
def model_set_weights(weights: Reals, count: int) -> None:
    """Takes their average over all ranks."""
