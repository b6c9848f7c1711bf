// The assembly half of switch.rs.

// spin_enter(tcb, cpu, features, xsave): runs the program; returns through spin_leave.
routine spin_enter
    .irp r, rbx, rbp, r12, r13, r14, r15
    push \r
    .endr
    mov [rdi + {runtime_sp}], rsp
routine spin_enter_window
    cmp dword ptr [rdi + {attention}], 0
    jne spin_leave
    mov eax, edx
    shr rdx, 32
    xrstor64 [rcx]
    mov rax, [rsi + {fs_base}]
    wrfsbase rax
    mov rax, [rsi + {gs_base}]
    wrgsbase rax
    // iretq sets rip, rsp and the flags at once, without touching the program's stack.
    mov eax, ss
    push rax
    push [rsi + {gpr} + 4 * 8]
    push [rsi + {rflags}]
    mov eax, cs
    push rax
    push [rsi + {rip}]
    // From here on, nothing of the runtime's is written.
    cmp dword ptr [rip + {key}], 0
    je 2f
    mov eax, {native_rights}
    xor ecx, ecx
    xor edx, edx
    wrpkru
2:
    mov rax, [rsi + {gpr} + 0 * 8]
    mov rcx, [rsi + {gpr} + 1 * 8]
    mov rdx, [rsi + {gpr} + 2 * 8]
    mov rbx, [rsi + {gpr} + 3 * 8]
    mov rbp, [rsi + {gpr} + 5 * 8]
    mov rdi, [rsi + {gpr} + 7 * 8]
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    mov r\n, [rsi + {gpr} + \n * 8]
    .endr
    mov rsi, [rsi + {gpr} + 6 * 8]
    iretq
routine spin_enter_window_end
    ud2

// spin_leave(tcb): returns from spin_enter.
routine spin_leave
    mov rsp, [rdi + {runtime_sp}]
    .irp r, r15, r14, r13, r12, rbp, rbx
    pop \r
    .endr
    ret

// spin_syscall(number, arguments, tcb)
routine spin_syscall
    mov rax, rdi
    mov r11, rdx
    mov rdi, [rsi]
    mov rdx, [rsi + 16]
    mov r10, [rsi + 24]
    mov r8, [rsi + 32]
    mov r9, [rsi + 40]
    mov rsi, [rsi + 8]
    xor ecx, ecx
routine spin_syscall_window
    cmp dword ptr [r11 + {attention}], 0
    jne 2f
    syscall
routine spin_syscall_window_end
    ret
2:  mov rax, -513 // NOT_STARTED
    ret

// spin_copy(to, from, length)
routine spin_copy
    mov rcx, rdx
routine spin_copy_access
    rep movsb
    mov eax, 1
    ret
routine spin_copy_failed
    xor eax, eax
    ret

// The handler of every signal: on_signal runs with the runtime's thread pointer.
routine spin_signal_entry
    rdfsbase rcx
    push rcx
    mov rax, [rip + {runtime_fs}]
    wrfsbase rax
    call {on_signal}
    pop rcx
    wrfsbase rcx
    ret

routine spin_signal_return
    mov eax, 15 // rt_sigreturn
    syscall

.purgem routine
