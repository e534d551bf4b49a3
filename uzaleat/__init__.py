"""Train language models on ordinary hardware, and chat with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uzaleat.authoring.check import check
    from uzaleat.authoring.scaffold import scaffold
    from uzaleat.benchmarking.steps import bench
    from uzaleat.compute import devices
    from uzaleat.data.readers.pack_rows import Reader
    from uzaleat.errors import UzaleatError
    from uzaleat.importing import import_model
    from uzaleat.interop.exporting import Export, Exporter
    from uzaleat.model import Model, load
    from uzaleat.monitor import Monitor
    from uzaleat.packs import installed, installed_models, installed_ops
    from uzaleat.records import Records
    from uzaleat.reporting.page import report
    from uzaleat.serving.server import serve
    from uzaleat.training.callbacks import Callback, hookimpl
    from uzaleat.training.loop import Trainer
    from uzaleat.training.plan.forecast import forecast
    from uzaleat.training.train import train

__all__ = [
    "Callback",
    "Export",
    "Exporter",
    "Model",
    "Monitor",
    "Reader",
    "Records",
    "Trainer",
    "UzaleatError",
    "bench",
    "check",
    "devices",
    "forecast",
    "hookimpl",
    "import_model",
    "installed",
    "installed_models",
    "installed_ops",
    "load",
    "report",
    "scaffold",
    "serve",
    "train",
]

# Each is imported when it is first used, so that `uzaleat --help` waits for none of them.
_HOMES = {
    "Trainer": "training.loop",
    "hookimpl": "training.callbacks",
    "Callback": "training.callbacks",
    "Export": "interop.exporting",
    "Exporter": "interop.exporting",
    "Model": "model",
    "Monitor": "monitor",
    "Reader": "data.readers.pack_rows",
    "Records": "records",
    "UzaleatError": "errors",
    "bench": "benchmarking.steps",
    "check": "authoring.check",
    "devices": "compute",
    "forecast": "training.plan.forecast",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uzaleat' has no attribute {name!r}")
    return getattr(import_module(f"uzaleat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
