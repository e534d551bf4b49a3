"""A backend that compiles what it is given and runs none of it, to hear what the driver says of each pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from uzaleat.backends.vulkan.backend import VulkanBackend
from uzaleat.backends.vulkan.pipelines import Statistics
from uzaleat.backends.vulkan.program import launches_of, pipeline_of
from uzaleat.graph.plan import Buffer, Plan, Program, held_dtype
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array


@dataclass
class CompiledShader:
    shader: str
    constants: list[int]  # that specialize it, of which the first is its threads
    statistics: Statistics  # in the driver's own words; none from a driver that tells nothing
    launches: int = 0  # in the plans


@dataclass
class _Hollow:
    """Stands for a buffer or a program."""

    shape: tuple[int, ...] = ()
    dtype: DType = "float32"

    def write(self, *values: object) -> None:
        pass

    def read(self, *place: object) -> NoReturn:
        raise AssertionError("a survey computes nothing")

    write_part, read_part, run = write, read, read


class ShaderSurvey(VulkanBackend):
    """It takes none of the device's memory for a model. It times nothing, and takes the choices that are remembered."""

    def __init__(self, index: int, precision: str = "auto", **options: Any) -> None:
        super().__init__(index, precision, **options, trusted=True)
        self.shaders: dict[object, CompiledShader] = {}

    def _timer(self) -> None:
        return None

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        return _Hollow(shape, dtype)

    def hold(self, values: Array) -> Buffer:
        return _Hollow(values.shape, held_dtype(values))

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> Program:
        for launch in launches_of(plan, self.info, self.precision == "half")[0]:
            if pipeline := pipeline_of(launch, self._pipelines, with_statistics=True):
                if pipeline not in self.shaders:
                    constants = [*map(int, launch.specialization.values())]
                    self.shaders[pipeline] = CompiledShader(
                        launch.build, constants, self._pipelines.statistics(pipeline)
                    )
                self.shaders[pipeline].launches += 1
        return _Hollow()
