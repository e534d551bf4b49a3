project('uzaleat-adagrad', 'cpp', default_options: ['cpp_std=c++17', 'warning_level=2'])

sdk = dependency('uzaleat', method: 'pkg-config', required: false)
if not sdk.found()
  sdk = declare_dependency(include_directories: '../../../sdk/include')
endif

glslang = find_program('glslang', 'glslangValidator', required: false)
if not glslang.found()
  error('the shader needs glslang; on Debian or Ubuntu, install glslang-tools')
endif

# The SPIR-V, as a C array: it goes into the library, and only building needs the compiler.
shader = custom_target(
  input: 'update.comp',
  output: 'update.h',
  command: [glslang, '--target-env', 'vulkan1.1', '--vn', 'update_spirv', '-o', '@OUTPUT@', '@INPUT@'],
)

python = import('python').find_installation(pure: false)
python.install_sources('uzaleat_adagrad/__init__.py', subdir: 'uzaleat_adagrad')

shared_module(
  'adagrad',
  ['adagrad.cpp', shader],
  dependencies: sdk,
  name_suffix: 'so',
  install: true,
  install_dir: python.get_install_dir() / 'uzaleat_adagrad',
)
