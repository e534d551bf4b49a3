"""Finds model plugins, and drives them through hooks that mirror the C ABI."""

from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

__all__ = ["LiveModel", "PluginSource", "Sizes"]
