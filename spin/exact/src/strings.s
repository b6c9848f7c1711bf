# Every routine here:
# - reads one character at a time, and none after the one that settles its result;
# - decides by branching, which labels do not follow, so lengths and pointers come out unlabelled;
# - but gives a position the label of what was sought, or `strchr(alphabet, secret)` would decode it;
# - copies with plain moves;
# - returns with no character left in a scratch register or the flags, where a dead label would
#   keep the thread tracked.
#
# A macro serves both character widths: `size` is 1 or 4, `unit` is byte or dword, and `char` and
# `wanted` are rcx and rsi at that width.

.pushsection .rodata.spin_exact_index, "a"
.balign 16
.globl spin_exact_index
spin_exact_index:
.popsection

.macro entry names:vararg
.irp name, \names
.Lentry_\name:
    .pushsection .rodata.spin_exact_index, "a"
    .short .Lentry_\name - spin_exact_code
    .asciz "\name"
    .balign 16, 0
    .popsection
.endr
.endm

.macro return
    xor ecx, ecx
    ret
.endm

# Returns rax with the label of rcx.
.macro return_marked
    add rax, rcx
    sub rax, rcx
    return
.endm

# The same, with that of the character in rsi. The rest of rsi may be left over from anything.
.macro return_found char, wanted
    xor ecx, ecx
    mov \char, \wanted
    return_marked
.endm

.macro return_zero
    xor eax, eax
    return
.endm

.pushsection .rodata.spin_exact_code, "a"
.globl spin_exact_code
spin_exact_code:

# Measuring

.macro length unbounded, bounded, size, unit
entry \unbounded
    mov rsi, -1
entry \bounded
    xor eax, eax
2:  cmp rax, rsi
    je 3f
    cmp \unit ptr [rdi + \size * rax], 0
    je 3f
    inc rax
    jmp 2b
3:  return
.endm

length strlen, strnlen, 1, byte
length wcslen, wcsnlen, 4, dword

# Searching for a character

.macro find_first size, unit, char, wanted
    mov rax, rdi
2:  mov \char, \unit ptr [rax]
    cmp \char, \wanted
    je 3f
    add rax, \size
    test \char, \char
    jnz 2b
    return_zero
3:  return_found \char, \wanted
.endm

.macro find_last size, unit, char, wanted
    xor eax, eax
2:  mov \char, \unit ptr [rdi]
    cmp \char, \wanted
    jne 3f
    mov rax, rdi
3:  add rdi, \size
    test \char, \char
    jnz 2b
    return_found \char, \wanted
.endm

.macro find_within size, unit, char, wanted
    mov rax, rdi
2:  sub rdx, 1
    jb 3f
    cmp \unit ptr [rax], \wanted
    je 4f
    add rax, \size
    jmp 2b
3:  return_zero
4:  return_found \char, \wanted
.endm

entry strchr, index
    find_first 1, byte, cl, sil
entry wcschr
    find_first 4, dword, ecx, esi
entry strrchr, rindex
    find_last 1, byte, cl, sil
entry wcsrchr
    find_last 4, dword, ecx, esi
entry rawmemchr, __rawmemchr
    mov rdx, -1
entry memchr
    find_within 1, byte, cl, sil
entry wmemchr
    find_within 4, dword, ecx, esi

entry strchrnul
    lea rax, [rdi - 1]
2:  inc rax
    mov cl, [rax]
    cmp cl, sil
    je 3f
    test cl, cl
    jnz 2b
3:  return_found cl, sil

entry memrchr
2:  sub rdx, 1
    jb 3f
    cmp [rdi + rdx], sil
    jne 2b
    lea rax, [rdi + rdx]
    return_found cl, sil
3:  return_zero

# Comparing

# Compares up to rdx characters; at the first difference, jumps to `differ` with rdi and rsi on it.
.macro compare size, unit, char, differ, stop_at_nul
2:  sub rdx, 1
    jb 3f
    mov \char, \unit ptr [rdi]
    cmp \char, \unit ptr [rsi]
    jne \differ
    add rdi, \size
    add rsi, \size
.if \stop_at_nul
    test \char, \char
    jnz 2b
.else
    jmp 2b
.endif
3:  return_zero
.endm

entry strcmp
    mov rdx, -1
entry strncmp
    compare 1, byte, cl, .Lbytes_differ, 1
entry memcmp, bcmp, __memcmpeq
    compare 1, byte, cl, .Lbytes_differ, 0
.Lbytes_differ:
    movzx eax, cl
    movzx ecx, byte ptr [rsi]
    sub eax, ecx
    return

entry wcscmp
    mov rdx, -1
entry wcsncmp
    compare 4, dword, ecx, .Lwide_differ, 1
entry wmemcmp
    compare 4, dword, ecx, .Lwide_differ, 0
.Lwide_differ:
    mov eax, 1
    jg 2f
    mov eax, -1
2:  return

.macro fold_case register
    cmp \register, 'A'
    jb 9f
    cmp \register, 'Z'
    ja 9f
    add \register, 'a' - 'A'
9:
.endm

# These fold ASCII as the C locale does, and leave other bytes to glibc, which knows the locale.
# The argument registers are therefore kept.
entry strcasecmp, __strcasecmp, strcasecmp_l
    mov r10, -1
    jmp 2f
entry strncasecmp, strncasecmp_l
    mov r10, rdx
2:  mov r8, -1
3:  inc r8
    cmp r8, r10
    je 5f
    movzx eax, byte ptr [rdi + r8]
    movzx r9d, byte ptr [rsi + r8]
    cmp eax, r9d
    jne 4f
    test eax, eax
    jnz 3b
    jmp 5f
4:  test al, al
    js 7f
    test r9b, r9b
    js 7f
    fold_case eax
    fold_case r9d
    sub eax, r9d
    jz 3b
    jmp 6f
5:  xor eax, eax
6:  xor r9d, r9d
    ret
7:  xor eax, eax
    xor r9d, r9d
    jmp r11

# Copying

# Advances rdi to its string's NUL.
.macro seek_end size, unit
    sub rdi, \size
9:  add rdi, \size
    cmp \unit ptr [rdi], 0
    jne 9b
.endm

# Copies the string at rsi, and leaves rdi on the copy's NUL.
.macro copy size, unit, char
8:  mov \char, \unit ptr [rsi]
    mov \unit ptr [rdi], \char
    test \char, \char
    jz 9f
    add rsi, \size
    add rdi, \size
    jmp 8b
9:
.endm

# Copies up to rdx characters but no NUL; leaves rdi after them, and the room left in rdx.
.macro copy_bounded size, unit, char
8:  test rdx, rdx
    jz 9f
    mov \char, \unit ptr [rsi]
    test \char, \char
    jz 9f
    mov \unit ptr [rdi], \char
    add rsi, \size
    add rdi, \size
    dec rdx
    jmp 8b
9:
.endm

# Stores rdx NULs at rdi.
.macro pad size, unit
8:  sub rdx, 1
    jb 9f
    mov \unit ptr [rdi + \size * rdx], 0
    jmp 8b
9:
.endm

.macro copiers cpy, pcpy, ncpy, pncpy, cat, ncat, size, unit, char
entry \cpy
    mov rax, rdi
    copy \size, \unit, \char
    return
entry \pcpy
    copy \size, \unit, \char
    mov rax, rdi
    return
entry \ncpy
    mov rax, rdi
    copy_bounded \size, \unit, \char
    pad \size, \unit
    return
entry \pncpy
    copy_bounded \size, \unit, \char
    mov rax, rdi
    pad \size, \unit
    return
entry \cat
    mov rax, rdi
    seek_end \size, \unit
    copy \size, \unit, \char
    return
entry \ncat
    mov rax, rdi
    seek_end \size, \unit
    copy_bounded \size, \unit, \char
    mov \unit ptr [rdi], 0
    return
.endm

copiers strcpy, stpcpy, strncpy, stpncpy, strcat, strncat, 1, byte, cl
copiers wcscpy, wcpcpy, wcsncpy, wcpncpy, wcscat, wcsncat, 4, dword, ecx

# Searching for sets and substrings

# Advances rax through the string at rdi. Each character jumps to `member` or `stranger`, as it is in
# the set at rsi or not, and label 2 takes the next; the string's NUL jumps to `end`. What it has read
# of the set is mixed into rcx.
.macro scan member, stranger, end
    lea rax, [rdi - 1]
    xor ecx, ecx
2:  inc rax
    mov r8b, [rax]
    test r8b, r8b
    jz \end
    lea rdx, [rsi - 1]
3:  inc rdx
    or cl, [rdx]
    cmp r8b, [rdx]
    je \member
    cmp byte ptr [rdx], 0
    jne 3b
    jmp \stranger
.endm

entry strspn
    scan 2b, .Lspan, .Lspan
entry strcspn
    scan .Lspan, 2b, .Lspan
.Lspan:
    sub rax, rdi
.Lfound:
    xor r8d, r8d
    return_marked
entry strpbrk
    scan .Lfound, 2b, .Lnot_found
.Lnot_found:
    xor r8d, r8d
    return_zero

# Tries each position in turn: faster searches read ahead, or index tables by the characters.
entry strstr
    lea rax, [rdi - 1]
    xor ecx, ecx
2:  inc rax
    mov rdx, -1
3:  inc rdx
    mov r8b, [rsi + rdx]
    test r8b, r8b
    jz .Lfound
    or cl, r8b
    cmp r8b, [rax + rdx]
    je 3b
    cmp byte ptr [rax + rdx], 0
    jne 2b
    jmp .Lnot_found

.Lcode_end:
.popsection

.pushsection .rodata.spin_exact_index, "a"
.Lindex_end:
.globl spin_exact_code_size, spin_exact_index_length
spin_exact_code_size:
    .quad .Lcode_end - spin_exact_code
spin_exact_index_length:
    .quad (.Lindex_end - spin_exact_index) / 16
.popsection
