"""What a run shows and records as it goes: its loss, validations and samples."""

from collections.abc import Callable

from uzaleat.batch import UNSCORED, Batch
from uzaleat.generation import Completion
from uzaleat.monitor import Monitor, Progress
from uzaleat.options import SamplingOptions, TrainOptions
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.evaluation import Evaluation, evaluate
from uzaleat.training.plan.setup import Prepared

LOSS_POINTS, VALIDATIONS, SAMPLES = 200, 10, 4  # in a run, spread evenly
SAMPLE_TOKENS = 50
PLAIN_SAMPLE_EVERY = 50  # steps, as in the C++ uzaLEAT
MAX_VALIDATION_SHARE = 0.05  # of the time
SCORING_SPEEDUP = 3  # scoring a token beside training on it


class Reporter:
    def __init__(
        self, prepared: Prepared, options: TrainOptions, monitor: Monitor, consider: Callable[[Evaluation], None]
    ) -> None:
        """`consider` is given each validation, always on the same tokens."""
        self._model, self._data, self._run = prepared.model, prepared.data, prepared.stored.runs[-1]
        self._options, self._monitor, self._consider = options, monitor, consider
        self.held_out = self._data.held_out if "model_score" in self._model.hooks else None
        self._sample_every = 0 if self._model.masked else options.sample_every
        if options.sample_every is None and self._model.declares_nothing:
            self._sample_every = PLAIN_SAMPLE_EVERY
        self._owes_validation = self._owes_sample = False

    def report(self, before: float, done: float, batch: Batch, is_settled: bool) -> None:
        """After a step that took the share of the run that is done from `before` to `done`.

        Validations and samples wait until the weights are settled, and so are those of a whole cluster.
        """

        def due(times: int) -> bool:
            return done < 1 and int(done * times) > int(before * times)

        run, every = self._run, self._sample_every
        assert run.loss is not None
        if due(LOSS_POINTS) or done >= 1:
            self._record(run.loss, batch)
        # By tokens and not by the clock, so that the same command validates, and so ends on, the same weights.
        scored = len(run.validations) * min(self.held_out.tokens if self.held_out else 0, self._data.judged_tokens)
        self._owes_validation |= due(VALIDATIONS) and scored / SCORING_SPEEDUP <= MAX_VALIDATION_SHARE * run.tokens
        self._owes_sample |= due(SAMPLES) if every is None else bool(every) and run.step % every == 0
        if is_settled:
            if self._owes_validation and done < 1:
                self.validate(self._data.judged_tokens)
            if self._owes_sample:
                self._sample()
            self._owes_validation = self._owes_sample = False
        left = (run.seconds - run.setup_seconds) * max(0, 1 - done) / done
        val_loss = run.validations[-1]["loss"] if run.validations else None
        info = self._model.metrics.summary()
        self._monitor.progress(Progress(run.step, min(done, 1), run.loss, val_loss, run.tokens_per_s, left, info))

    def _record(self, loss: float, batch: Batch) -> None:
        run = self._run
        figures = {"loss": loss, "tokens_per_s": run.tokens_per_s, "peak_mb": peak_megabytes()}
        run.losses.append({"step": run.step, "tokens": run.tokens, "seconds": run.seconds, **figures})
        if not self._data.train.choices:
            run.masked = bool(self._model.masked)
            run.sampled_targets += batch.scored
            run.sampled_bytes += int(self._data.tokenizer.byte_lengths[batch.targets[batch.targets != UNSCORED]].sum())

    def validate(self, max_tokens: float) -> None:
        if self.held_out:
            result = evaluate(self._model, self._data.tokenizer, self.held_out, max_tokens)
            figures = {name: value for name, value in vars(result).items() if name not in ("perplexity", "tokens")}
            if min(max_tokens, result.tokens) > self._data.judged_tokens:  # only the same tokens compare
                result = evaluate(self._model, self._data.tokenizer, self.held_out, self._data.judged_tokens)
                figures["judged_loss"] = result.loss
            self._run.validations.append({"step": self._run.step, **figures})
            self._consider(result)

    def judge(self) -> None:
        """A validation that is not recorded."""
        if self.held_out:
            self._consider(evaluate(self._model, self._data.tokenizer, self.held_out, self._data.judged_tokens))

    def _sample(self) -> None:
        tokenizer, prompt = self._data.tokenizer, (self._data.held_out or self._data.train).sample_prompt()
        asked, run = self._options, self._run
        options = SamplingOptions(
            max_tokens=SAMPLE_TOKENS if asked.max_tokens is None else asked.max_tokens,
            temperature=asked.temperature,
            top_p=asked.top_p,
            seed=run.recipe.seed + run.step,
        )
        text = Completion(self._model, tokenizer, prompt, options).finish().text
        shown = tokenizer.decode(prompt[-SAMPLE_TOKENS:])
        self._run.samples.append({"step": self._run.step, "prompt": shown, "text": text})
        self._run.thin_history()
        self._monitor.sample(self._run.step, shown, text)
