"""The connection to Vulkan's drivers, and to the validation layer that tests run under."""

import functools
from typing import Any

from uzaleat.backends.vulkan.api import (
    INSTALL_DRIVER,
    Handle,
    array,
    listed,
    output,
    strings,
    struct,
    text,
    version,
    vk,
)
from uzaleat.errors import UzaleatError

_PORTABILITY = "VK_KHR_portability_enumeration"  # without it MoltenVK stays hidden


class Instance:
    def __init__(self, validate: bool) -> None:
        self.complaints: list[str] = []  # the validation layer's
        offered = listed("VkExtensionProperties", vk.vkEnumerateInstanceExtensionProperties, vk.ffi.NULL)
        portable = any(text(extension.extensionName) == _PORTABILITY for extension in offered)
        extensions = [_PORTABILITY] * portable + ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validate
        checks = array("VkValidationFeatureEnableEXT", [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT])
        validation = struct(
            "VkValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks
        )
        request = struct(
            "VkInstanceCreateInfo",
            pNext=validation if validate else vk.ffi.NULL,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portable,
            pApplicationInfo=struct("VkApplicationInfo", apiVersion=version(1, 3)),
            enabledLayerCount=validate,
            ppEnabledLayerNames=strings(["VK_LAYER_KHRONOS_validation"]),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        self.handle = output("VkInstance", vk.vkCreateInstance, request, vk.ffi.NULL)
        if validate:
            self._listen()

    def command(self, name: str) -> Any:
        """An extension's command, which the loader does not export."""
        return vk.ffi.cast(f"PFN_{name}", vk.vkGetInstanceProcAddr(self.handle, name.encode()))

    def physical_devices(self) -> list[Handle]:
        try:
            devices = list(listed("VkPhysicalDevice", vk.vkEnumeratePhysicalDevices, self.handle))
        except UzaleatError:  # what a loader answers when none of its drivers finds its hardware
            devices = []
        if not devices:
            raise UzaleatError(f"no Vulkan driver finds a device; {INSTALL_DRIVER}")
        return devices

    def _listen(self) -> None:
        def note(severity: int, kind: int, data: Handle, user: Handle) -> int:
            self.complaints.append(text(data.pMessage))
            return 0

        self._callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", note)
        request = struct(
            "VkDebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        create = self.command("vkCreateDebugUtilsMessengerEXT")
        output("VkDebugUtilsMessengerEXT", create, self.handle, request, vk.ffi.NULL)


@functools.cache
def open_instance(validate: bool) -> Instance:
    """It lasts as long as the process: some drivers do not survive being unloaded and loaded again."""
    return Instance(validate)
