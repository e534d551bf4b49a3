"""A recurrence in each channel, three times over; and ops with state that are wrong."""

import numpy as np

from uzaleat import ops


class FadeInNumpy(ops.SequenceOp):
    """`state = keep * state + gain * x` for each token, or with `reverse` from the last to the first."""

    reverse: bool = False

    shared = ("gain",)

    @property
    def causal(self):
        return not self.reverse

    def width(self, gain, x, keep):
        if x.shape != keep.shape or gain.shape != x.shape[1:]:
            raise ValueError("it takes gain [width], and x and keep [tokens, width]")
        return x.shape[-1]

    def state(self, gain, x, keep):
        return gain.shape

    def numpy(self, state, gain, x, keep):
        result = np.empty_like(x)
        for token in range(len(x))[:: -1 if self.reverse else 1]:
            result[token] = state[...] = keep[token] * state + gain * x[token]
        return result

    def gradient(self, grad, result, gain, x, keep):
        total = type(self).again(ops.ones(gain.shape), grad, ops.shift(keep, -1), reverse=True)
        return [total * x, total * gain, total * ops.shift(result)]

    again = staticmethod(lambda *tensors, **numbers: ops.fade_in_numpy(*tensors, **numbers))


class FadeInC(FadeInNumpy):
    kernel = "libkernels.so:fade"
    again = staticmethod(lambda *tensors, **numbers: ops.fade_in_c(*tensors, **numbers))


class FadeInBoth(FadeInC):
    shader = "fade.spv"
    again = staticmethod(lambda *tensors, **numbers: ops.fade_in_both(*tensors, **numbers))


class StateNotUpdated(FadeInNumpy):
    def numpy(self, state, gain, x, keep):
        return super().numpy(state.copy(), gain, x, keep)


class KernelForgets(FadeInNumpy):
    kernel = "libkernels.so:fade_and_forget"


class StateTooLarge(FadeInNumpy):
    def state(self, gain, x, keep):
        return [1024, 1024]


class StateNotTaken(FadeInNumpy):
    def numpy(self, gain, x, keep):
        return x
