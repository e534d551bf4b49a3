project(
  'uzaleat',
  'c',
  version: '0.1.0',
  meson_version: '>=1.1',
  default_options: ['buildtype=release', 'c_std=gnu11', 'warning_level=2'],
)

python = import('python').find_installation(pure: false)

install_subdir(
  'uzaleat',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: ['backends/cpu/kernels/meson.build', 'backends/guard/meson.build'],
)
install_subdir('sdk', install_dir: python.get_install_dir() / 'uzaleat', install_tag: 'python-runtime')
install_subdir(
  'template',
  install_dir: python.get_install_dir() / 'uzaleat',
  install_tag: 'python-runtime',
  exclude_directories: ['__pycache__'],
)
subdir('uzaleat/backends/guard')
subdir('uzaleat/backends/cpu/kernels')
subdir('shaders')
