"""A trained model, as the Python API presents it."""

from copy import deepcopy
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from uzaleat.checkpoint import Checkpoint
from uzaleat.generation import Chat, Completion
from uzaleat.monitor import Monitor
from uzaleat.options import DEFAULT_MODEL, DataOptions, FilePath, LoadOptions, SamplingOptions
from uzaleat.plugins import LiveModel
from uzaleat.training.compute import open_backend
from uzaleat.training.datasets import Paths, source_of, tokenize
from uzaleat.training.evaluation import Evaluation, evaluate
from uzaleat.training.stored import StoredModel


class Model:
    """Made by `load`. The weights are read when they are first needed."""

    def __init__(self, file: Checkpoint, options: LoadOptions, monitor: Monitor) -> None:
        self._file, self._options, self._monitor = file, options, monitor
        self._stored = StoredModel.read(file)
        self._stored.check_agrees(options, file)

    @cached_property
    def _live(self) -> LiveModel:
        return self._stored.start(self._file, open_backend(self._options), self._monitor.note)

    def info(self) -> dict[str, Any]:
        """The architecture, its sizes and settings, and the history of its training."""
        stored, runs = self._stored, self._stored.runs
        kept = ("step", "tokens", "epochs", "seconds", "finished", "loss", "device", "losses", "validations", "samples")
        return {
            "arch": stored.source.name,
            "pack": stored.source.pack and f"{stored.source.pack} {stored.source.version}",
            "parameters": stored.parameters,
            "step": stored.step,
            "sizes": asdict(stored.sizes),
            "settings": dict(stored.settings),
            "dialogue": stored.knows_turns,
            "runs": [{"command": run.command} | {name: deepcopy(vars(run)[name]) for name in kept} for run in runs],
        }

    def generate(self, prompt: str = "", **sampling: Any) -> Completion:
        """Continues raw text. The options are `max_tokens`, `temperature`, `top_p`, `top_k` and `seed`."""
        return self.stream(prompt, **sampling).finish()

    def stream(self, prompt: str = "", **sampling: Any) -> Completion:
        """As `generate`, but the text is made as you iterate over the result."""
        tokenizer, context = self._stored.tokenizer, self._stored.sizes.context
        tokens = tokenizer.encode(prompt)
        if len(tokens) > context:
            self._monitor.warning(
                f"the prompt has {len(tokens):,} tokens, and the model reads only the last {context:,}"
            )
        self._live.reader.forget()
        return Completion(self._live, tokenizer, tokens, SamplingOptions.of(sampling))

    def chat(self, system: str | None = None, **sampling: Any) -> Chat:
        """A new conversation. It takes the options of `generate`."""
        stored, options = self._stored, SamplingOptions.of(sampling)
        return Chat(self._live, stored.tokenizer, stored.knows_turns, system, options, self._monitor.warning)

    def evaluate(self, data: Paths, **options: Any) -> Evaluation:
        """Scores every target in the data once. The options say how it is read, as in `train`."""
        source, tokenizer = source_of(data, DataOptions.of(options)), self._stored.tokenizer
        documents = tokenize(source, tokenizer, None, self._options.threads, self._monitor).documents
        return evaluate(self._live, tokenizer, documents)


def load(path: FilePath = DEFAULT_MODEL, *, monitor: Monitor | None = None, **options: Any) -> Model:
    """Opens a model file. The options are `threads` and `precision`; a size or `arch` must be the file's own."""
    return Model(Checkpoint(Path(path)), LoadOptions.of(options), monitor or Monitor())
