# One library for each instruction set, from the same sources. Never -march=native: a wheel must run elsewhere.
sources = files(
  'adamw.c',
  'attention.c',
  'batched_matmul.c',
  'convolution.c',
  'cumsum.c',
  'dropout.c',
  'experts.c',
  'few_rows.c',
  'half.c',
  'indexing.c',
  'int8.c',
  'linear_attention.c',
  'loops.c',
  'loss.c',
  'matmul.c',
  'norms.c',
  'pack.c',
  'packed.c',
  'peak.c',
  'pool.c',
  'recipe.c',
  'reduce.c',
  'rounded.c',
  'run.c',
  'selection.c',
  'sequence.c',
  'tile.c',
  'wkv7.c',
)

if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c', '-mtune=haswell']
  instruction_sets = {
    'baseline': [],
    'avx2': avx2,
    'avx512': ['-mfma', '-mavx512f', '-mavx512dq', '-mavx512vl', '-mavx512bw'],
  }
elif host_machine.cpu_family() == 'aarch64'
  # gcc's first scheduler hoists a tile's loads until its sums no longer fit the registers. On x86 it is off already.
  instruction_sets = {'neon': meson.get_compiler('c').get_supported_arguments('-fno-schedule-insns')}
else
  instruction_sets = {'baseline': []}
endif

# gcc 13 splits a multiply-add in a short chain, which would make a row's bits depend on the size of its tile.
always_fused = meson.get_compiler('c').get_supported_arguments('--param=avoid-fma-max-bits=0')

foreach name, flags : instruction_sets
  shared_module(
    'kernels_' + name,
    sources,
    c_args: flags + always_fused + ['-ffp-contract=fast', '-fno-math-errno', '-Wno-unused-parameter'],
    dependencies: [dependency('threads'), meson.get_compiler('c').find_library('m', required: false)],
    gnu_symbol_visibility: 'hidden',
    name_suffix: 'so',
    install: true,
    install_dir: python.get_install_dir() / 'uzaleat/backends/cpu',
  )
endforeach
