version: 1
why: >
  Nothing is made public. A call that one of these jumps out of must be closed, or a later return to
  the same place could be taken for its own.
always: true
stand_ins: true
functions:
  - object: libc.so.6
    symbol: [longjmp, _longjmp, siglongjmp, __longjmp_chk]
    unwinds: true
  - object: libc.so.6
    symbol: [setcontext, swapcontext]
    switches: true
  - object: libc.so.6
    symbol: [__sigsetjmp, getcontext, swapcontext]
    saves: true
  - object: "libstdc++.so.*"
    symbol: __cxa_begin_catch
    unwinds: true
  # An exception, a panic or a cancellation runs each frame's destructors before anything catches it.
  - symbol: _Unwind_SetIP
    lands_at: arg1
