project(
  'uzaleat',
  'c',
  version: '0.2.0',
  meson_version: '>=1.1',
  default_options: ['buildtype=release', 'c_std=gnu11', 'warning_level=2'],
)

python = import('python').find_installation(pure: false)

# `make` leaves bytecode among the sources, and a wheel must not take it along.
bytecode = run_command(
  python,
  '-c', 'import glob; print(*glob.glob("**/__pycache__", root_dir="uzaleat", recursive=True))',
  check: true,
).stdout().split()

install_subdir(
  'uzaleat',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: bytecode,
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
