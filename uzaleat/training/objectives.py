"""The batches of each thing that a model can learn: the next token, masked tokens, or the right option."""

from collections.abc import Iterator

from uzaleat.batch import Batch
from uzaleat.data import Documents
from uzaleat.modelfile.run import Run
from uzaleat.objectives.choice import ChoiceBatches
from uzaleat.objectives.masked_token import MaskedBatches, masked_evaluation_batches
from uzaleat.objectives.next_token import TrainingBatches, evaluation_batches
from uzaleat.plugins.runtime import LiveModel
from uzaleat.tokenizer import Tokenizer
from uzaleat.training.plan.datasets import TrainingData

SCORED_TOGETHER = 4096  # tokens

Batches = TrainingBatches | MaskedBatches | ChoiceBatches


def training_batches(model: LiveModel, data: TrainingData, run: Run) -> Batches:
    order = model.context, run.recipe.batch, run.recipe.seed, run.recipe.shuffle_buffer, run.position
    if data.train.choices:
        return ChoiceBatches(data.train, data.tokenizer, *order)
    if share := model.masked:
        return MaskedBatches(data.train, data.tokenizer, share, *order)
    return TrainingBatches(data.train, *order, pack=model.takes_batches)


def scoring_rows(model: LiveModel) -> int:
    return max(1, SCORED_TOGETHER // model.context)


def scoring_batches(model: LiveModel, tokenizer: Tokenizer, documents: Documents) -> Iterator[Batch]:
    if share := model.masked:
        return masked_evaluation_batches(documents, tokenizer, share, model.context, scoring_rows(model))
    return evaluation_batches(documents, model.context, scoring_rows(model))
