"""The data of `eval`, read as the model that it is for takes it, and that model's score on it."""

from dataclasses import replace
from functools import partial
from typing import Any

from uzaleat.corpora import Tell, Wanted, say_nothing, tokenize
from uzaleat.data import Source
from uzaleat.data.batches.matches import has_negatives
from uzaleat.data.labels import label_places
from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.errors import UzaleatError
from uzaleat.evaluation.answers import GREEDY, answer_all
from uzaleat.evaluation.metrics import Grader
from uzaleat.evaluation.questions import Question, questions_in, with_any_template
from uzaleat.evaluation.results import with_fields
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.objectives import Evaluation, objective_for, usual_objective
from uzaleat.options import EvalOptions
from uzaleat.plugins.runtime import Runtime
from uzaleat.pooling import Pooling
from uzaleat.system.memory import machine_memory


def _wanted(header: Header, name: str, embeds: bool) -> Wanted:
    if header.classifier:
        return Wanted((LABELLED,), name)
    if embeds:
        return Wanted((MATCHES,), None if header.has_head else name, (header.pooling or Pooling()).pair_prompts)
    return Wanted(("pairs",) if header.tokenizer.mask_id is None else (MATCHES,))


class EvalSet:
    """It is read before the model starts, so that bad data is refused at once."""

    def __init__(
        self,
        source: Source,
        asked: EvalOptions,
        header: Header,
        name: str,
        embeds: bool,
        threads: int | None,
        monitor: Monitor,
        tell: Tell,
    ) -> None:
        """`embeds` says that this model is made for embedding, or the one that it is compared with."""
        self._asked, self._header, self._monitor = asked, header, monitor
        tokenizer, files = header.tokenizer, ", ".join(source.paths)
        read = partial(tokenize, source, vocab=None, threads=threads, monitor=monitor, memory=machine_memory().free)
        marked = self.corpus = read(tokenizer, tell=tell, wanted=_wanted(header, name, embeds and not asked.answers))
        self._documents = self.corpus.documents.sequences()
        self.questions: list[Question] = []
        if header.classifier:
            label_places(self._documents.store.labels, header.classifier.labels, files, name)
        if self._documents.grouped == MATCHES and not has_negatives(self._documents):
            raise UzaleatError(f"recall is among the different positives of the pairs, and {files} has only one")
        if not asked.answers:
            return
        if self._documents.grouped or not (tokenizer.chat_template or tokenizer.bare):
            marked = read(with_any_template(tokenizer), tell=say_nothing)
        self.questions = questions_in(marked.documents, marked.tokenizer, asked.limit)
        if not self.questions:
            raise UzaleatError(
                f"--answers needs prompts with answers, and {files} has only plain text; "
                "name the columns with --input-key and --output-key, or leave --answers out"
            )

    @property
    def needs_head(self) -> bool:
        return not self._documents.choices and objective_for(self._documents.grouped).output == "logits"

    def score(self, runtime: Runtime) -> Evaluation:
        tokenizer, documents, monitor = self._header.tokenizer, self._documents, self._monitor
        if 0 < documents.choices < len(documents):
            monitor.warning(f"{len(documents) - documents.choices:,} records have no options, and are not scored")
        context = min(runtime.context, self._header.longest_for(kind := documents.grouped))
        if kind and (cut := documents.cut_dialogues(context)):
            monitor.warning(f"{cut:,} of {len(documents):,} {kind} are longer than the context, and are shortened")
        if runtime.can_score or not self.questions:
            result = usual_objective(runtime, documents).evaluate(runtime, tokenizer, documents)
        else:
            monitor.note(f"There is no loss, since the plugin {runtime.source.name} lacks model_score.")
            unknown: Any = None
            result = Evaluation(unknown, unknown, None, documents.scored)
        if not self.questions:
            return result
        tokenizer, greedy = with_any_template(tokenizer), replace(GREEDY, max_tokens=self._asked.max_tokens)
        answers = answer_all(runtime, tokenizer, self.questions, greedy, slots=self._asked.slots, monitor=monitor)
        return with_fields(result, **vars(Grader(tokenizer).scores(answers)))
