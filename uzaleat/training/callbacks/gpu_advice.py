"""Tells the user, early in a run, if the GPU is doing them no good."""

from uzaleat.backends.cpu import CpuBackend
from uzaleat.compute import is_gpu, measure_speed
from uzaleat.monitor import Monitor
from uzaleat.plugins.runtime import LiveModel
from uzaleat.training.plan.sizing import step_seconds

AFTER_STEPS = 10
SLOW_STEP_SECONDS = 0.5
MARGIN = 1.3  # the CPU's time is only an estimate


class GpuWatch:
    """Judges the GPU once, by the fastest of the first few steps, or sooner if they are slow."""

    def __init__(self, model: LiveModel, threads: int | None, monitor: Monitor) -> None:
        self._model, self._threads, self._monitor = model, threads, monitor
        self._watching = is_gpu(model.backend)
        self._calls_before = model.backend.gpu_calls
        self._steps: list[tuple[int, float]] = []

    def saw_step(self, tokens: int, seconds: float) -> None:
        if not self._watching:
            return
        self._steps.append((tokens, seconds))
        if not self._model.engine:
            self._watching = False
            self._judge_use()
        elif len(self._steps) >= (2 if seconds > SLOW_STEP_SECONDS else AFTER_STEPS):
            self._watching = False
            self._judge_speed(*max(self._steps, key=lambda step: step[0] / step[1]))

    def _judge_use(self) -> None:
        model = self._model
        if model.backend.gpu_calls == self._calls_before and not model.metrics.gpu_calls:
            self._monitor.warning(
                f"the plugin {model.source.name} does not use the GPU; "
                "it computes for itself, and not on the host table"
            )

    def _judge_speed(self, tokens: int, seconds: float) -> None:
        backend = self._model.backend
        on_cpu = step_seconds(self._model.sizes, tokens, measure_speed(CpuBackend(self._threads)))
        if seconds >= MARGIN * on_cpu:
            flags = "--gpu, --device or --precision" if backend.precision == "half" else "--gpu or --device"
            self._monitor.warning(
                f"{backend.name} trains {tokens / seconds:,.0f} tokens/s, and the CPU should manage about "
                f"{tokens / on_cpu:,.0f}; to move there, press Ctrl-C and give the same command without {flags}"
            )
