"""What a model learns from its data: the next token, masked tokens, or the right option."""

from uzaleat.batch import Batch
from uzaleat.data import Documents
from uzaleat.objectives.base import Evaluation, Objective
from uzaleat.objectives.choice import Choice
from uzaleat.objectives.masked_token import MaskedToken
from uzaleat.objectives.next_token import NextToken
from uzaleat.plugins.runtime import Runtime

__all__ = ["Batch", "Choice", "Evaluation", "MaskedToken", "NextToken", "Objective", "usual_objective"]


def usual_objective(runtime: Runtime, documents: Documents) -> Objective:
    """The one that this model and this data call for."""
    return Choice() if documents.choices else MaskedToken() if runtime.plugin.masked else NextToken()
