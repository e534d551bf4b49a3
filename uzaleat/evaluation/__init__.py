"""The answers that a model writes, and how they compare with the wanted ones. `objectives/` scores the losses."""

from uzaleat.evaluation.answers import Answer as Answer
from uzaleat.evaluation.answers import answer_all as answer_all
from uzaleat.evaluation.metrics import AnswerScores as AnswerScores
from uzaleat.evaluation.metrics import Grader as Grader
from uzaleat.evaluation.questions import Question as Question
from uzaleat.evaluation.questions import questions_in as questions_in
from uzaleat.evaluation.questions import questions_of as questions_of
