"""Tells the user, early in a run, if the GPU is doing them no good."""

from uzaleat.backends.cpu import CpuBackend
from uzaleat.plugins.live import LiveModel
from uzaleat.training.machine import measure_speed
from uzaleat.training.sizing import step_seconds

AFTER_STEPS = 10
MARGIN = 1.3  # the CPU's time is only an estimate


def gpu_advice(model: LiveModel, tokens: int, seconds: float, threads: int | None) -> str | None:
    """From the tokens and the time of a step that the model has just taken."""
    if not model.engine:
        if model.backend.gpu_calls or model.metrics.gpu_calls:
            return None
        return f"the plugin {model.source.name} does not use the GPU; it computes for itself, and not on the host table"
    on_cpu = step_seconds(model.sizes, tokens, measure_speed(CpuBackend(threads)))
    if seconds < MARGIN * on_cpu:
        return None
    return (
        f"{model.backend.name} trains {tokens / seconds:,.0f} tokens/s, and the CPU should manage about "
        f"{tokens / on_cpu:,.0f}; to move there, press Ctrl-C and give the same command without --gpu or --device"
    )
