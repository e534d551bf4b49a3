"""A plugin's mistakes, told so that its author can find them."""

from uzaleat.errors import UzaleatError
from uzaleat.tracebacks import explained


class PluginError(UzaleatError):
    def __init__(self, plugin: str, where: str, what: str) -> None:
        super().__init__(f"the plugin {plugin}, {where}, {what}")


def blame(plugin: str, where: str, error: BaseException) -> PluginError:
    return PluginError(plugin, where, f"failed: {explained(error)}")
