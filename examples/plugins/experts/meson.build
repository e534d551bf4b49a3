project('uzaleat-experts', 'cpp', default_options: ['cpp_std=c++17', 'warning_level=2'])

# An installed uzaLEAT's headers, if PKG_CONFIG_PATH has `uzaleat sdk --pkg-config-path`; else this repository's.
sdk = dependency('uzaleat', method: 'pkg-config', required: false)
if not sdk.found()
  sdk = declare_dependency(include_directories: '../../../sdk/include')
endif

python = import('python').find_installation(pure: false)
python.install_sources('uzaleat_experts/__init__.py', subdir: 'uzaleat_experts')

shared_module(
  'experts',
  'experts.cpp',
  dependencies: sdk,
  name_suffix: 'so',
  install: true,
  install_dir: python.get_install_dir() / 'uzaleat_experts',
)
