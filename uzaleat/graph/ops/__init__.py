"""The op table. Importing this package fills `OPS` and `FUNCTIONS`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
