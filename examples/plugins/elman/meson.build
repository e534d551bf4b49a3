project('uzaleat-elman', 'cpp', default_options: ['cpp_std=c++17', 'warning_level=2'])

python = import('python').find_installation(pure: false)
python.install_sources('uzaleat_elman/__init__.py', subdir: 'uzaleat_elman')

shared_module(
  'elman',
  'elman.cpp',
  name_suffix: 'so',
  install: true,
  install_dir: python.get_install_dir() / 'uzaleat_elman',
)
