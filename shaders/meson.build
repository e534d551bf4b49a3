# The SPIR-V is checked in, so that installing needs no shader compiler. `make shaders` builds it again.
install_subdir(
  'spirv',
  install_dir: python.get_install_dir() / 'uzaleat/backends/vulkan',
  install_tag: 'python-runtime',
)
