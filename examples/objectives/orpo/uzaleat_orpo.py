"""ORPO (Hong, Lee and Thorne, 2024): the chosen answer's cross-entropy, and its odds against the rejected one's."""

from uzaleat import ops
from uzaleat.objectives import Answers, PairObjective


def log_odds(answers: Answers) -> ops.Tensor:
    mean = answers.log_prob / answers.tokens
    return mean - ops.log(ops.maximum(1 - ops.exp(mean), 1e-7))


class ORPO(PairObjective):
    beta: float = 0.1

    def pair_loss(self, chosen: Answers, rejected: Answers) -> ops.Tensor:
        return -chosen.log_prob / chosen.tokens + self.beta * ops.softplus(log_odds(rejected) - log_odds(chosen))
