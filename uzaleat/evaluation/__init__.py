"""How well a model does on some data, and the answers that it writes. `objectives/` scores the losses."""

from uzaleat.evaluation.answers import Answer as Answer
from uzaleat.evaluation.answers import answer_all as answer_all
from uzaleat.evaluation.metrics import AnswerScores as AnswerScores
from uzaleat.evaluation.metrics import Grader as Grader
from uzaleat.evaluation.questions import Question as Question
from uzaleat.evaluation.questions import questions_in as questions_in
from uzaleat.evaluation.questions import questions_of as questions_of
