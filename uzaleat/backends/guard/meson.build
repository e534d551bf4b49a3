shared_module(
  'guard',
  'guard.c',
  name_suffix: 'so',
  install: true,
  install_dir: python.get_install_dir() / 'uzaleat/backends/guard',
)
