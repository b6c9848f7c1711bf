version: 1
why: >
  All that is made public is that a word of a freed block is not the allocator's 64-bit random tag. A freed block is dead, so erasing it changes no correct program, and keeps its
  labels from guarding pages and causing moves. The size is in the word before the block; a block with
  bit 1 set there has a mapping to itself, whose labels go when it is unmapped.
always: true
functions:
  - object: libc.so.6
    symbol: __libc_free
    when: "arg0 != 0 && !(u64[arg0 - 8] & 2)"
    frees: { at: arg0, size: "(u64[arg0 - 8] & -8) - 8" }
  # It frees a buffer that may hold a secret file, and `free` is watched only while a thread is tracked.
  - object: libc.so.6
    symbol: fclose
    scrub: true
  # To catch a double free, glibc compares a block's second word with that tag. A block reaches
  # that branch unerased from `realloc`, or from a `free` that began natively.
  - object: libc.so.6
    symbol: _int_free
    branch_to: "free(): double free detected in tcache 2"
    public_input: flags
  # A resident heap stands in for these.
  - symbol: [malloc, calloc, realloc, memalign, aligned_alloc, posix_memalign, free, malloc_usable_size]
    allocator: true
