"""From logits to a token."""

from uzaleat.sampling.sampler import Mirostat, Sampler, guided, log_softmax

__all__ = ["Mirostat", "Sampler", "guided", "log_softmax"]
