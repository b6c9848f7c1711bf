version: 1
why: >
  The replacements obey the ordinary rules. They read only the bytes that the C standard needs, so a
  neighbour's secret neither moves the process nor labels the result. They find lengths and positions by
  branching, so on a secret they stop the process, unless they seek a line end in `format: lines` or
  their caller may branch.
  A position has the label of the character, set or string that was sought.
always: true
stand_ins: true
functions:
  - { object: libc.so.6, symbol: memchr, exact: memchr }
  - { object: libc.so.6, symbol: memcmp, exact: memcmp }
  - { object: libc.so.6, symbol: __memcmpeq, exact: __memcmpeq }
  - { object: libc.so.6, symbol: memrchr, exact: memrchr }
  - { object: libc.so.6, symbol: rawmemchr, exact: rawmemchr }
  - { object: libc.so.6, symbol: stpcpy, exact: stpcpy }
  - { object: libc.so.6, symbol: stpncpy, exact: stpncpy }
  - { object: libc.so.6, symbol: strcasecmp, exact: strcasecmp }
  - { object: libc.so.6, symbol: strcasecmp_l, exact: strcasecmp_l }
  - { object: libc.so.6, symbol: strcat, exact: strcat }
  - { object: libc.so.6, symbol: strchr, exact: strchr }
  - { object: libc.so.6, symbol: strchrnul, exact: strchrnul }
  - { object: libc.so.6, symbol: strcmp, exact: strcmp }
  - { object: libc.so.6, symbol: strcpy, exact: strcpy }
  - { object: libc.so.6, symbol: strcspn, exact: strcspn }
  - { object: libc.so.6, symbol: strlen, exact: strlen }
  - { object: libc.so.6, symbol: strncasecmp, exact: strncasecmp }
  - { object: libc.so.6, symbol: strncasecmp_l, exact: strncasecmp_l }
  - { object: libc.so.6, symbol: strncat, exact: strncat }
  - { object: libc.so.6, symbol: strncmp, exact: strncmp }
  - { object: libc.so.6, symbol: strncpy, exact: strncpy }
  - { object: libc.so.6, symbol: strnlen, exact: strnlen }
  - { object: libc.so.6, symbol: strpbrk, exact: strpbrk }
  - { object: libc.so.6, symbol: strrchr, exact: strrchr }
  - { object: libc.so.6, symbol: strspn, exact: strspn }
  - { object: libc.so.6, symbol: strstr, exact: strstr }
  - { object: libc.so.6, symbol: wcpcpy, exact: wcpcpy }
  - { object: libc.so.6, symbol: wcpncpy, exact: wcpncpy }
  - { object: libc.so.6, symbol: wcscat, exact: wcscat }
  - { object: libc.so.6, symbol: wcschr, exact: wcschr }
  - { object: libc.so.6, symbol: wcscmp, exact: wcscmp }
  - { object: libc.so.6, symbol: wcscpy, exact: wcscpy }
  - { object: libc.so.6, symbol: wcslen, exact: wcslen }
  - { object: libc.so.6, symbol: wcsncat, exact: wcsncat }
  - { object: libc.so.6, symbol: wcsncmp, exact: wcsncmp }
  - { object: libc.so.6, symbol: wcsncpy, exact: wcsncpy }
  - { object: libc.so.6, symbol: wcsnlen, exact: wcsnlen }
  - { object: libc.so.6, symbol: wcsrchr, exact: wcsrchr }
  - { object: libc.so.6, symbol: wmemchr, exact: wmemchr }
  - { object: libc.so.6, symbol: wmemcmp, exact: wmemcmp }
