"""Turns a forward pass into training, scoring and cached decoding."""

from uzaleat.engine.decoder import Continuation as Continuation
from uzaleat.engine.device import Device as Device
from uzaleat.engine.diagnosis import Diagnosis as Diagnosis
from uzaleat.engine.diagnosis import NotFiniteError as NotFiniteError
from uzaleat.engine.engine import Engine as Engine
from uzaleat.engine.engine import MemoryConfig as MemoryConfig
from uzaleat.engine.lora import Adapter as Adapter
from uzaleat.engine.scoring import Loss as Loss
from uzaleat.engine.scoring import Whole as Whole
from uzaleat.engine.trace import Additions as Additions
from uzaleat.engine.trace import FirstState as FirstState
from uzaleat.engine.updating import OptimizerSettings as OptimizerSettings
from uzaleat.engine.workspace import Workspace as Workspace
