"""An op maps a row of each tensor to a row of the result. A row is a vector along the last axis."""

import numpy as np
from uzaleat import ops


class Op(ops.PackOp):
    """Holds each value softly between -cap and cap."""

    cap: float = 2.0  # an annotated field is a fixed number, which a model may give

    def width(self, x: ops.Tensor) -> int:
        """The length of the result's rows. Refuse here all that the op cannot take."""
        if not self.cap > 0:
            raise ValueError(f"cap must be above 0, not {self.cap}")
        return x.shape[-1]

    def numpy(self, x: np.ndarray) -> np.ndarray:
        """The definition, on [rows, width]. Its parameters name the op's tensors."""
        return self.cap * np.tanh(x / self.cap)

    def gradient(self, grad: ops.Tensor, result: ops.Tensor, x: ops.Tensor) -> list[ops.Tensor]:
        """One for each tensor."""
        return [grad * (1 - ops.square(result / self.cap))]
