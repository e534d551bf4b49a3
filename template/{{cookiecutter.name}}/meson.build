{% if pack_of(cookiecutter).is_native -%}
project(
  '{{ cookiecutter.name }}',
  'cpp',
  meson_version: '>=1.1',
  default_options: ['buildtype=release', 'cpp_std=c++17', 'warning_level=2'],
)

package = import('python').find_installation(pure: false).get_install_dir() / '{{ cookiecutter.__package }}'

# All else in the package's folder is installed as it is, a trained model too.
install_subdir(
  'src/{{ cookiecutter.__package }}',
  install_dir: package,
  install_tag: 'runtime',
  strip_directory: true,
  exclude_files: ['model.cpp'],
)

shared_module(
  'model',
  'src/{{ cookiecutter.__package }}/model.cpp',
  include_directories: 'include',
  gnu_symbol_visibility: 'hidden',
  name_suffix: 'so',
  install: true,
  install_dir: package,
  install_tag: 'runtime',
)
{%- endif %}
