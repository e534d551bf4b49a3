project('uzaleat-sparsemax', 'c', default_options: ['c_std=c11', 'warning_level=2'])

# An installed uzaLEAT's headers, if PKG_CONFIG_PATH has `uzaleat sdk --pkg-config-path`; else this repository's.
sdk = dependency('uzaleat', method: 'pkg-config', required: false)
headers = sdk.found() ? sdk.get_variable('includedir') : meson.project_source_root() / '../../../sdk/include'
if not import('fs').is_file(headers / 'uzaleat_op.glsl')
  error('the headers of uzaLEAT are missing; set PKG_CONFIG_PATH to what `uzaleat sdk --pkg-config-path` prints')
endif

glslang = find_program('glslang', 'glslangValidator', required: false)
if not glslang.found()
  error('the shader needs glslang; on Debian or Ubuntu, install glslang-tools')
endif

python = import('python').find_installation(pure: false)
package = python.get_install_dir() / 'uzaleat_sparsemax'
python.install_sources('uzaleat_sparsemax/__init__.py', 'uzaleat_sparsemax/recall.gutr', subdir: 'uzaleat_sparsemax')

shared_module('sparsemax', 'sparsemax.c', c_args: '-I' + headers, name_suffix: 'so', install: true, install_dir: package)

custom_target(
  input: 'sparsemax.comp',
  output: 'sparsemax.spv',
  command: [glslang, '--target-env', 'vulkan1.1', '-I' + headers, '-o', '@OUTPUT@', '@INPUT@'],
  install: true,
  install_dir: package,
)
