"""The Vulkan backend: compute shaders on any GPU. Importing it needs no Vulkan."""

from uzaleat.backends.vulkan.backend import VulkanBackend
from uzaleat.backends.vulkan.devices import DeviceInfo, best_device, list_devices
from uzaleat.backends.vulkan.survey import CompiledShader, ShaderSurvey

__all__ = ["CompiledShader", "DeviceInfo", "ShaderSurvey", "VulkanBackend", "best_device", "list_devices"]
