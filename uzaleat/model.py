"""A trained model, as the Python API presents it."""

import gc
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from msgspec import to_builtins

from uzaleat.checkpoints import model_file_of
from uzaleat.compute import open_backend
from uzaleat.corpora import Tell, say_nothing, source_of, warn_of, weights_of, with_trained_keys
from uzaleat.data import Report, Source
from uzaleat.data.prompts import dialogues_of, read_prompts
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.evaluation import Answer, answer_all, questions_of
from uzaleat.evaluation.answer_file import Answered, AnswerFile, apart_from
from uzaleat.evaluation.embedding_file import Embedded, check_out, write_embeddings
from uzaleat.evaluation.eval_set import EvalSet
from uzaleat.evaluation.label_file import write_labels
from uzaleat.evaluation.questions import with_any_template
from uzaleat.evaluation.results import incomparable, with_fields
from uzaleat.generation import Chat, Completion
from uzaleat.generation.classifying import Classification, classified
from uzaleat.generation.completion import check_samplers
from uzaleat.generation.scoring import Embedder, Text, by_likelihood, by_scorer, check_question, states_of
from uzaleat.generation.sequence import checked, fresh_seed
from uzaleat.importing import export_model
from uzaleat.legacy.model_file import is_foreign, open_foreign
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.objectives import Evaluation
from uzaleat.options import (
    DEFAULT_MODEL,
    AnswerFileOptions,
    ComputeOptions,
    DataOptions,
    EvalOptions,
    FilePath,
    LoadOptions,
    Paths,
    SamplingOptions,
    SlotOptions,
    TemplateOptions,
)
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.source import shipped_model_file
from uzaleat.system.memory import trim_heap
from uzaleat.tokenizer import Dialogue
from uzaleat.training.commands import repeat_commands
from uzaleat.training.plan.agreement import check_agrees


class Model:
    """Made by `load`. Its plugin starts, and its weights are read, when they are first needed."""

    def __init__(self, name: FilePath, options: LoadOptions, monitor: Monitor) -> None:
        self.path = path = Path(name) if is_foreign(Path(name), options) else model_file_of(name, monitor)
        is_cached = path != Path(name)
        self._typed = os.fspath(name) if is_cached else str(path)  # for messages
        self.name = self._typed.rstrip("/") if is_cached else path.name
        self._options, self._monitor = options, monitor
        self._started: Runtime | None = None
        self._file: Checkpoint | None = None
        self._closed = False
        if is_foreign(path, options):
            backend = open_backend(options, monitor)
            self._header, self._started = open_foreign(path, options, backend, monitor)
            self._started.another = lambda: open_foreign(path, options, backend, Monitor())[1]
        else:
            self._header, self._file = Header.read(file := Checkpoint(path)).chosen(file, monitor)
            check_agrees(self._header, options, Path(name))
        if options.adapter is not None:
            self._add_adapter(os.fspath(options.adapter))
        self._header.use_template(options, monitor)

    def _add_adapter(self, name: str) -> None:
        from uzaleat.interop.adapters.applying import overlaid

        if not self._file:
            self.close()
            raise UzaleatError(f"{self._typed} is in its plugin's own format, and takes no --adapter")
        self._header = overlaid(self._header, self._file, name, self._monitor)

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
    def _runtime(self) -> Runtime:
        if self._closed:
            raise UzaleatError(f"{self._typed} has been closed; load it again")
        if self._started is None:
            assert self._file
            start = partial(self._header.start, self._file, self._options, open_backend(self._options, self._monitor))
            self._started = start(self._monitor)
            self._started.another = partial(start, Monitor())
            self._started.use_context(self._options.context or self._started.context)
        return self._started

    @property
    def _decoder(self) -> Runtime:
        if not (self._runtime.plugin.writes or self._header.classifier):
            raise UzaleatError(
                f"{self._typed} is an encoder, which reads text and writes none; it can embed, and `choose`"
            )
        self._require_head("write")
        return self._runtime

    def _require_head(self, purpose: str) -> None:
        if self._header.classifier:
            raise UzaleatError(f"{self._typed} is a classifier, so it cannot {purpose}; use `classify`")
        if not self._header.has_head:
            raise UzaleatError(
                f"{self._typed} came with no head for tokens, so it cannot {purpose}; it gives embeddings and hidden "
                "states, and `train` on text teaches it a new head"
            )

    def info(self) -> dict[str, Any]:
        """The architecture, its sizes and settings, and the history of its training."""
        header, runs, adapter = self._header, self._header.runs, self._header.adapter
        kept = "step tokens epochs seconds finished stopped loss device losses validations samples"
        return {
            "arch": header.source.name,
            "pack": header.source.pack and f"{header.source.pack} {header.source.version}",
            "parameters": header.parameters,
            "has_weights": bool(header.parameters) or header.plugin_files != [],
            "weights": header.weight_forms if header.parameters else None,
            "gguf_type": header.gguf_type,
            "dtype": header.dtype,
            "from": header.origin,
            "lora": adapter and adapter.rank,
            "lora_alpha": adapter and (adapter.alpha or float(adapter.rank)),
            "lora_targets": [*adapter.targets] if adapter else [],
            "lora_dropout": adapter and adapter.dropout,
            "has_state": header.first_state != "zero",
            "has_scorer": header.has_scorer,
            "has_head": header.has_head,
            "labels": header.classifier and [*header.classifier.labels],
            "embeds": header.is_for_embedding,
            "pooling": to_builtins(header.pooling),
            "mask_id": header.tokenizer.mask_id,
            "step": header.step,
            "sizes": asdict(header.sizes),
            "settings": dict(header.settings),
            "dialogue": header.knows_turns,
            "sampling": dict(header.sampling),
            "system": header.system,
            "template_variables": deepcopy(header.tokenizer.template_variables),
            "needs": sorted({f"{one.pack} {one.version}" for one in header.unfinished.config.packs()})
            if header.unfinished
            else [],
            "runs": [
                {"command": command, "best": to_builtins(run.chosen)}
                | {name: deepcopy(getattr(run, name)) for name in kept.split()}
                for run, command in zip(runs, repeat_commands(runs, self.path), strict=True)
            ],
        }

    def generate(self, prompt: str = "", **sampling: Any) -> Completion:
        """Continues raw text. The options are the sampling flags."""
        return self.stream(prompt, **sampling).finish()

    def stream(self, prompt: str = "", **sampling: Any) -> Completion:
        """As `generate`, but the text is made as you iterate over the result."""
        tokenizer, context = self._header.tokenizer, self._decoder.reach
        tokens = tokenizer.encode_prompt(checked(prompt))
        if len(tokens) > context:
            self._monitor.warning(
                f"the prompt has {len(tokens):,} tokens, and the model reads only the last {context:,}"
            )
        self._runtime.reader.forget()
        return Completion(self._runtime, tokenizer, tokens, self._sampling(sampling))

    def chat(self, system: str | None = None, **sampling: Any) -> Chat:
        """A new conversation, by default with the system text of its training. It takes the options of `generate`."""
        system = self._header.system if system is None else system
        header, options = self._header, self._sampling(sampling)
        return Chat(self._decoder, header.tokenizer, header.knows_turns, system, options, self._monitor.warning)

    def _sampling(self, given: dict[str, Any]) -> SamplingOptions:
        options, runtime = SamplingOptions.of(given), self._decoder
        check_samplers(runtime, options)
        if options.seed is not None and not (runtime.can_stream or runtime.takes_seed):
            self._monitor.warning(
                f"--seed has no effect, since {runtime.source.name} has no model_seed or model_logits"
            )
        return options.with_defaults(self._header.sampling)

    def choose(self, prompt: str, options: Sequence[str]) -> list[float]:
        """A probability for each option."""
        return self.choose_all([(prompt, options)])[0]

    def choose_all(self, questions: Iterable[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """As `choose`, for pairs of a prompt and its options, which are packed together."""
        if not (questions := list(questions)):
            return []
        for question in questions:
            check_question(*question)
        model, tokenizer, warn = self._runtime, self._header.tokenizer, self._monitor.warning
        if model.plugin.masked and not self._header.classifier:
            chances = by_scorer(model, tokenizer, questions, warn)
        else:
            self._require_head("choose")
            chances = by_likelihood(model, tokenizer, self._header.knows_turns, self._header.system, questions, warn)
        return [np.exp(logarithms).tolist() for logarithms in chances]

    @overload
    def classify(self, text: str, /) -> Classification: ...  # type: ignore[overload-overlap]

    @overload
    def classify(self, texts: Iterable[str], /) -> list[Classification]: ...

    def classify(self, texts: str | Iterable[str], /) -> Classification | list[Classification]:
        """The `label` and `probabilities` of a text, or of each of several, which are packed together."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            return next(self._classified([texts]))
        return list(self._classified(texts))

    def classify_file(self, data: Paths, **options: Any) -> Iterator[Classification]:
        """For each record of the data, as you iterate. The options are the flags of `classify` that read a file."""
        return self._classified(self._texts_in(data, options, Report()))

    def _texts_in(self, data: Paths, options: dict[str, Any], report: Report) -> Iterator[str]:
        """The text or the prompt of each record, and each line of plain text."""
        source = self._source(data, DataOptions.of(options))
        if options.get("system") is not None:
            raise OptionError("--system would do nothing, since only the text is read; leave it out")

        def texts() -> Iterator[str]:
            source.download(self._monitor)
            yield from (dialogue.messages[-1].content for dialogue in read_prompts(source, report))
            warn_of(report, self._monitor)

        return texts()

    def label_file(self, data: Paths, out: FilePath, **options: Any) -> int:
        """As `classify_file`, into the new .csv, .tsv or .jsonl file `out`. Returns the number of texts."""
        return write_labels(self.classify_file(data, **options), Path(out))

    def _classified(self, texts: Iterable[str]) -> Iterator[Classification]:
        if not self._header.classifier:
            raise UzaleatError(
                f"{self._typed} is no classifier; to make one, train it on texts with labels: "
                f"uzaleat train --from {shlex.quote(self._typed)} --objective classify --data labelled.csv"
            )
        return classified(self._runtime, self._header.tokenizer, texts, self._monitor.warning)

    def encode(self, text: str) -> list[int]:
        """The ids that `generate`, `logits` and `hidden_states` read for a text."""
        if not isinstance(text, str):
            raise UzaleatError(f"`encode` gives the ids of one text, not of {text!r:.60}; for vectors, use `embed`")
        return self._header.tokenizer.encode_prompt(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens spell nothing."""
        return self._header.tokenizer.decode(ids)

    def hidden_states(self, texts: Iterable[Text]) -> list[Reals]:
        """[tokens, width] for each text or list of ids: the last layer's output. The texts are packed together."""
        return states_of(self._runtime, self._header.tokenizer, texts, "hidden")

    def embed(self, texts: Iterable[Text], *, prompt_name: str | None = None) -> Reals:
        """[texts, width]: by the model's own pooling, or for an encoder that has none, the mean as a unit vector.

        `prompt_name`, such as "query", picks what the model expects before that kind of text.
        """
        embedder = self._embedder
        return embedder.embed(texts, embedder.pooling.prompt(prompt_name), self._monitor.warning)

    def embed_file(self, data: Paths, out: FilePath, *, prompt_name: str | None = None, **options: Any) -> Embedded:
        """As `embed`, for each record of the data, into the new .npy or .jsonl file `out`."""
        check_out(Path(out))
        prompt = (embedder := self._embedder).pooling.prompt(prompt_name)
        texts = list(self._texts_in(data, options, report := Report()))
        if report.skipped and Path(out).suffix.lower() == ".npy":
            self._monitor.warning(f"the rows of {out} pass over the skipped records; in a .jsonl, each has its text")

        def parts() -> Iterator[tuple[list[str], Reals]]:
            done = 0
            for some, vectors in embedder.parts(texts, prompt, self._monitor.warning):
                self._monitor.preparing("embedding", (done := done + len(some)) / len(texts))
                yield some, vectors

        return write_embeddings(Path(out), parts(), (len(texts), embedder.width))

    @property
    def _embedder(self) -> Embedder:
        if not (embedder := embedder_of(self)):
            raise UzaleatError(
                f"{self._typed} is a decoder with no pooling of its own; `train --objective embed` teaches it one, "
                "or in Python, pool its `hidden_states`"
            )
        return embedder

    def logits(self, text: Text) -> Reals:
        """[tokens, vocabulary]: what a decoder expects after each token, or an encoder in its place."""
        self._require_head("give logits")
        return states_of(self._runtime, self._header.tokenizer, [text], "logits")[0]

    def export(self, out: FilePath, *, format: str, quantize: str | None = None, dtype: str | None = None) -> None:
        """For transformers (`hf`), llama.cpp (`gguf`) or a pack's exporter, with any LoRA merged.

        `peft` and `gguf-lora` write the LoRA alone.

        `dtype` is by default the precision that the model came in. For `gguf`, `quantize` is q8_0, q6_k, q5_k_m, q4_k_m
        or q4_0; with neither, a quantized model keeps its own types.
        """
        if not self._file:
            raise UzaleatError(f"{self._typed} is in its plugin's own format, and cannot be exported")
        if os.path.realpath(out) == os.path.realpath(self._typed):
            raise UzaleatError(f"--out {out} is the model itself, so it is left as it is; name another --out")
        if self._options.plugin or self._options.model_so:
            self._header.source = self._header.source.found(self._options, self.path)
        export_model(self._header, self._file, Path(out), format, quantize, dtype, self._monitor)

    def evaluate(
        self, data: Paths, *, answers: bool = False, against: "FilePath | Model | None" = None, **options: Any
    ) -> Evaluation:
        """Scores every target in the data once. The options are the flags of `eval`.

        With `answers`, it also writes each answer, and the result gains `exact_match`, `f1` and their kin.
        With `against`, the result gains `against`: the same for that model. Only one is in memory at a time.
        """
        asked = EvalOptions.of(options | {"answers": answers})
        if any(weights_of(data)):
            self._monitor.warning("weights are for training; here every record is scored once")
        if against is None:
            return self._evaluated(self._eval_set(data, asked))
        other = against if isinstance(against, Model) else beside(self, against)
        if bool(self._header.classifier) != bool(other._header.classifier):
            raise UzaleatError(
                f"--against: of {self._typed} and {other._typed}, only one is a classifier, so no figure compares"
            )
        own = self._eval_set(data, asked, other)
        with _as_against():  # before either model runs
            its = other._eval_set(data, asked, self, say_nothing)
        if caveat := incomparable(own.corpus, its.corpus):
            self._monitor.warning(caveat)
        other._unload()
        result = self._evaluated(own)
        self._unload()
        with _as_against():
            result = with_fields(result, against=other._evaluated(its))
        other._unload()
        return result

    def _unload(self) -> None:
        """Frees its weights until they are next needed, unless a chat or a stream still holds them."""
        if self._file and self._started:
            self._started = None
            gc.collect()  # a runtime and its reader refer to each other
            trim_heap()

    def _source(self, data: Paths, options: DataOptions, rival: "Model | None" = None) -> Source:
        """With the system text and the keys of its training. One that had no keys takes its `rival`'s."""
        source = source_of(data, options, self._header.system)
        for model, monitor in (self, self._monitor), (rival, Monitor()):
            if model and (runs := model._header.runs):
                source = with_trained_keys(source, runs[-1].config, monitor)
        return source

    def _eval_set(self, data: Paths, asked: EvalOptions, rival: "Model | None" = None, tell: Tell = warn_of) -> EvalSet:
        if asked.answers and (self._header.classifier or self._header.tokenizer.mask_id is not None):
            _ = self._decoder  # which refuses both
        embeds = any(model and model._header.is_for_embedding for model in (self, rival))
        source, threads = self._source(data, asked, rival), self._options.threads
        eval_set = EvalSet(source, asked, self._header, self._typed, embeds, threads, self._monitor, tell)
        if eval_set.needs_head:
            self._require_head("be scored on text")
        return eval_set

    def _evaluated(self, eval_set: EvalSet) -> Evaluation:
        return eval_set.score(self._decoder if eval_set.questions else self._runtime)

    def answer(
        self, prompts: Iterable[str | Sequence[Mapping[str, Any]]], system: str | None = None, **options: Any
    ) -> list[Answer]:
        """A reply to each prompt, which is a message or a list of them, as in `chat`. They are written in batches.

        The options are `slots` and the sampling flags. Prompt `i` takes `seed + i`.
        """
        slots = SlotOptions(slots=options.pop("slots", None)).slots
        system = DataOptions(system=self._header.system if system is None else system).system
        dialogues = [dialogue.with_system(system) for dialogue in dialogues_of(prompts)]
        return self._answers(dict(enumerate(dialogues)), self._sampling(options), slots)

    def answer_file(self, data: Paths, out: FilePath, **options: Any) -> Answered:
        """Writes a reply to each record of the data into `out`, as JSONL. The options are the flags of `generate`."""
        given = {name: options.pop(name) for name in vars(SamplingOptions()) if name in options}
        source, report = self._source(data, asked := AnswerFileOptions.of(options)), Report()
        source.download(self._monitor)
        dialogues = list(read_prompts(apart_from(source, Path(out), asked.resume, self._monitor), report))
        warn_of(report, self._monitor)
        sampling = self._sampling(given).with_defaults({"seed": fresh_seed()})
        with AnswerFile(Path(out), dialogues, with_any_template(self._header.tokenizer), self._monitor) as file:
            answers = self._answers(file.unanswered, sampling, asked.slots, file.add)
        return file.summary(answers, sampling.seed or 0)

    def _answers(
        self,
        dialogues: Mapping[int, Dialogue],
        sampling: SamplingOptions,
        slots: int | None,
        on_answer: Callable[[Answer], None] = lambda answer: None,
    ) -> list[Answer]:
        tokenizer, knows_turns = self._header.tokenizer, self._header.knows_turns
        write = partial(answer_all, slots=slots, knows_turns=knows_turns, monitor=self._monitor, on_answer=on_answer)
        return write(self._decoder, tokenizer, questions_of(dialogues, tokenizer, knows_turns), sampling)


@contextmanager
def _as_against() -> Iterator[None]:
    """Says that an error is of the second model, and not of --model."""
    try:
        yield
    except UzaleatError as error:
        raise UzaleatError(f"--against: {error}".replace("another --model", "another")) from error


def beside(model: Model, name: FilePath) -> Model:
    """Another model to compare it with: on the same compute, with the same template flags, and with no adapter."""
    if not (name and isinstance(name, str | os.PathLike)):
        raise OptionError(f"--against must be a model's file or name, not {name!r:.60}")
    own, shared = model._options, (*vars(ComputeOptions()), *vars(TemplateOptions()), "context")
    options = LoadOptions(**{option: getattr(own, option) for option in shared})
    with_code = replace(options, plugin=own.plugin, model_so=own.model_so, tokenizer=own.tokenizer)
    with _as_against():
        other = Model(name, with_code if is_foreign(Path(name), with_code) else options, model._monitor)
    if other._header.source.name == model._header.source.name:
        other._options = with_code
    return other


def opened(model: Model) -> tuple[Runtime, Header]:
    """For the server, which drives the plugin itself."""
    return model._runtime, model._header


def embedder_of(model: Model) -> Embedder | None:
    """None for a model that is made to write text, and not to embed it."""
    runtime, header = opened(model)
    embeds = header.pooling or runtime.plugin.masked or not header.has_head
    return Embedder(runtime, header.tokenizer, header.pooling, header.carried) if embeds else None


def load(path: FilePath | None = None, *, monitor: Monitor | None = None, **options: Any) -> Model:
    """Opens a model file, or a Hugging Face name or folder.

    By default it is the file that the pack of `arch` ships, else model.uleat.
    The options are the compute flags, `adapter` for a LoRA of PEFT's or in GGUF,
    and `model_so` or `plugin` for a model whose code is not installed.
    """
    asked = LoadOptions.of(options)
    shipped = shipped_model_file(asked.arch) if path is None and asked.arch else None
    return Model(shipped or (DEFAULT_MODEL if path is None else path), asked, monitor or Monitor())
