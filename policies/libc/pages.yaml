version: 1
why: >
  Nothing is made public. A credential's stand-in keeps its tripwire for good, and whatever shares its page faults
  each time that native code touches it. A small block's neighbours are the next few dozen that anything allocates.
always: true
stand_ins: true
functions:
  # Any allocator that has both can give a block pages of its own.
  - symbol: malloc
    aligned: memalign
bindings:
  library: the C library
  defines: [__libc_start_main, strdup]
  functions:
    - { symbol: [strdup, strndup], keys: credential, key: { at: arg0, size: 1 }, isolates: true }
