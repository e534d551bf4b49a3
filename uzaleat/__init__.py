"""Train language models on ordinary hardware, and chat with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uzaleat.authoring.check import check as check
    from uzaleat.authoring.scaffold import scaffold as scaffold
    from uzaleat.benchmarking.steps import bench as bench
    from uzaleat.compute import devices as devices
    from uzaleat.data.readers.pack_rows import Reader as Reader
    from uzaleat.engine import NotFiniteError as NotFiniteError
    from uzaleat.errors import UzaleatError as UzaleatError
    from uzaleat.importing import import_model as import_model
    from uzaleat.interop.exporting import Export as Export
    from uzaleat.interop.exporting import Exporter as Exporter
    from uzaleat.model import Model as Model
    from uzaleat.model import load as load
    from uzaleat.monitor import Monitor as Monitor
    from uzaleat.packs import installed as installed
    from uzaleat.packs import installed_models as installed_models
    from uzaleat.packs import installed_ops as installed_ops
    from uzaleat.records import Records as Records
    from uzaleat.reporting.page import report as report
    from uzaleat.serving.server import serve as serve
    from uzaleat.training.callbacks import Callback as Callback
    from uzaleat.training.callbacks import hookimpl as hookimpl
    from uzaleat.training.loop import Trainer as Trainer
    from uzaleat.training.plan.forecast import forecast as forecast
    from uzaleat.training.preview import Sequences as Sequences
    from uzaleat.training.train import train as train

# Each is imported when it is first used, so that `uzaleat --help` waits for none of them.
_HOMES = {
    "Callback": "training.callbacks",
    "Export": "interop.exporting",
    "Exporter": "interop.exporting",
    "Model": "model",
    "Monitor": "monitor",
    "NotFiniteError": "engine",
    "Reader": "data.readers.pack_rows",
    "Records": "records",
    "Sequences": "training.preview",
    "Trainer": "training.loop",
    "UzaleatError": "errors",
    "bench": "benchmarking.steps",
    "check": "authoring.check",
    "devices": "compute",
    "forecast": "training.plan.forecast",
    "hookimpl": "training.callbacks",
    "import_model": "importing",
    "installed": "packs",
    "installed_models": "packs",
    "installed_ops": "packs",
    "load": "model",
    "report": "reporting.page",
    "scaffold": "authoring.scaffold",
    "serve": "serving.server",
    "train": "training.train",
}
if not TYPE_CHECKING:  # a type checker cannot read a computed list, and goes by the imports above
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uzaleat' has no attribute {name!r}")
    return getattr(import_module(f"uzaleat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
