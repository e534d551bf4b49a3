"""A trained model, as the Python API presents it."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from uzaleat.checkpoint import Checkpoint
from uzaleat.errors import UzaleatError
from uzaleat.generation import Chat, Completion
from uzaleat.monitor import Monitor
from uzaleat.options import DEFAULT_MODEL, DataOptions, FilePath, LoadOptions, SamplingOptions
from uzaleat.plugins.discovery import find_model
from uzaleat.plugins.live import LiveModel
from uzaleat.training.agreement import check_agrees
from uzaleat.training.compute import open_backend
from uzaleat.training.datasets import Paths, source_of, tokenize, with_trained_keys
from uzaleat.training.evaluation import Evaluation, evaluate
from uzaleat.training.foreign import is_foreign, open_foreign
from uzaleat.training.stored import StoredModel


class Model:
    """Made by `load`. Its plugin starts, and its weights are read, when they are first needed."""

    def __init__(self, path: Path, options: LoadOptions, monitor: Monitor) -> None:
        self.path, self._options, self._monitor = path, options, monitor
        self._started: LiveModel | None = None
        self._closed = False
        if is_foreign(path, options):
            self._stored, self._started = open_foreign(path, options, open_backend(options, monitor), monitor)
        else:
            self._file = Checkpoint(path)
            self._stored = StoredModel.read(self._file)
            check_agrees(self._stored, options, path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the plugin. Left undone, that happens when the model is collected, or when Python exits."""
        if self._started:
            self._started.close()
        self._started, self._closed = None, True

    @property
    def _live(self) -> LiveModel:
        if self._closed:
            raise UzaleatError(f"{self.path} has been closed; load it again")
        if self._started is None:
            backend = open_backend(self._options, self._monitor)
            self._started = self._stored.start(self._file, self._options, backend, self._monitor)
        return self._started

    def info(self) -> dict[str, Any]:
        """The architecture, its sizes and settings, and the history of its training."""
        stored, runs = self._stored, self._stored.runs
        kept = ("step", "tokens", "epochs", "seconds", "finished", "loss", "device", "losses", "validations", "samples")
        return {
            "arch": stored.source.name,
            "pack": stored.source.pack and f"{stored.source.pack} {stored.source.version}",
            "parameters": stored.parameters,
            "has_weights": bool(stored.parameters) or stored.plugin_files != [],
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
        tokenizer, context = self._stored.tokenizer, self._live.reach
        tokens = tokenizer.encode(prompt)
        if len(tokens) > context:
            self._monitor.warning(
                f"the prompt has {len(tokens):,} tokens, and the model reads only the last {context:,}"
            )
        self._live.reader.forget()
        return Completion(self._live, tokenizer, tokens, self._sampling(sampling))

    def chat(self, system: str | None = None, **sampling: Any) -> Chat:
        """A new conversation. It takes the options of `generate`."""
        stored, options = self._stored, self._sampling(sampling)
        return Chat(self._live, stored.tokenizer, stored.knows_turns, system, options, self._monitor.warning)

    def _sampling(self, given: dict[str, Any]) -> SamplingOptions:
        options, hooks = SamplingOptions.of(given), self._live.hooks
        if "model_logits" not in hooks:
            if options.top_k:
                raise UzaleatError(f"--top-k needs the function model_logits, which the plugin {hooks.name} lacks")
            if options.seed is not None and "model_seed" not in hooks:
                self._monitor.warning(f"--seed has no effect, since {hooks.name} has no model_seed or model_logits")
        return options

    def evaluate(self, data: Paths, **options: Any) -> Evaluation:
        """Scores every target in the data once. The options say how it is read, as in `train`."""
        source, tokenizer = source_of(data, DataOptions.of(options)), self._stored.tokenizer
        if runs := self._stored.runs:
            source = with_trained_keys(source, runs[-1].flags, self._monitor)
        documents = tokenize(source, tokenizer, None, self._options.threads, self._monitor).documents
        return evaluate(self._live, tokenizer, documents)


def load(path: FilePath | None = None, *, monitor: Monitor | None = None, **options: Any) -> Model:
    """Opens a model file: by default the one that the pack of `arch` ships, else model.uleat.

    The options are the compute flags, and `model_so` or `plugin` for a model whose code is not installed.
    """
    asked = LoadOptions.of(options)
    shipped = find_model(asked.arch).trained_file() if path is None and asked.arch else None
    return Model(shipped or Path(DEFAULT_MODEL if path is None else path), asked, monitor or Monitor())
