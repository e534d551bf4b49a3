"""What a model learns from its data: tokens, the right option, the better answer, a label or an embedding."""

from uzaleat.batch import Batch
from uzaleat.data import Documents
from uzaleat.objectives.base import Evaluation, Objective
from uzaleat.objectives.choice import Choice
from uzaleat.objectives.classification import Classify
from uzaleat.objectives.embedding import Embed
from uzaleat.objectives.masked_token import MaskedToken
from uzaleat.objectives.next_token import NextToken
from uzaleat.objectives.preferences import DPO, KTO, PairObjective, ThumbObjective
from uzaleat.objectives.sequences import Answers
from uzaleat.plugins.runtime import Runtime

__all__ = ["Batch", "Choice", "Evaluation", "MaskedToken", "NextToken", "Objective", "usual_objective"]
__all__ += ["DPO", "KTO", "Answers", "Classify", "Embed", "PairObjective", "ThumbObjective"]

# By the kind of records that calls for each. Its `task` is the name of its entry point.
BY_RECORDS: dict[str, type[Objective]] = {one.records: one for one in (DPO, KTO, Classify, Embed) if one.records}


def objective_for(records: str | None) -> type[Objective]:
    """The usual one for that kind of whole records. For any other data, the base class says what all have in common."""
    return BY_RECORDS[records] if records else Objective


def usual_objective(runtime: Runtime, documents: Documents) -> Objective:
    """The one that this model and this data call for."""
    if documents.grouped:
        return BY_RECORDS[documents.grouped]()
    return Choice() if documents.choices else MaskedToken() if runtime.plugin.masked else NextToken()
