"""From logits to a token."""

from uzaleat.sampling.sampler import Sampler

__all__ = ["Sampler"]
