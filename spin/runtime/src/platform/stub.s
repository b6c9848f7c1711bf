// The assembly half of stub.rs.

// Sets the thread's rights, and changes no flag.
.macro set_rights rights
    mov eax, \rights
    mov ecx, 0
    mov edx, 0
    wrpkru
.endm

// rcx is the address after the `syscall`. The flags must be saved before anything changes them.
routine spin_stub_entry
    mov r11, rcx
    mov ecx, [rip + {key}]
    jrcxz 2f
    mov gs:[{spill}], rax
    mov gs:[{spill} + 8], rdx
    set_rights 0
    mov rax, gs:[{spill}]
    mov rdx, gs:[{spill} + 8]
2:  mov rcx, r11
    rdgsbase r11
    mov r11, [r11 - {gs_offset} + {cpu}]
    .set .Lgpr, {gpr}
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    mov [r11 + .Lgpr], \register
    .set .Lgpr, .Lgpr + 8
    .endr
    // From here on, rbx is the TCB and rbp the saved registers.
    mov rbp, r11
    mov [rbp + {rip}], rcx
    rdgsbase rbx
    lea rbx, [rbx - {gs_offset}]
    mov rsp, [rbx + {runtime_sp}]
    pushfq
    pop rax
    mov [rbp + {rflags}], rax
    mov [rbp + {gpr} + 11 * 8], rax
    cld

    mov rdi, [rbx + {fast_path}]
    test rdi, rdi
    jz .Ldeclined
    and rsp, -16
    sub rsp, 16 * 16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rsp + 16 * \n], xmm\n
    .endr
    lea rsi, [rbp + {gpr}]
    mov rdx, rbx
    call {drive}
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    cmp rdx, {declined}
    je .Ldeclined
    mov [rbx + {result}], rax
    cmp rdx, {done}
    jne spin_return_window_end

routine spin_return_window
    cmp dword ptr [rbx + {attention}], 0
    jne spin_return_window_end
    push [rbp + {rflags}]
    popfq
    mov ecx, [rip + {key}]
    jrcxz 2f
    set_rights {native_rights}
2:  mov rax, [rbx + {result}]
    mov r11, rbp
    .set .Lgpr, {gpr} + 8
    .irp register, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11
    mov \register, [r11 + .Lgpr]
    .set .Lgpr, .Lgpr + 8
    .endr
    jmp rcx

// The call has been made, and the runtime is to finish it. Any general register may be the program's again.
routine spin_return_window_end
    cmp dword ptr [rip + {key}], 0
    je 2f
    set_rights 0
2:  cld
    rdgsbase rbx
    sub rbx, {gs_offset}
    mov rbp, [rbx + {cpu}]
    lea rax, [rbx + {made}]
    jmp 2f
.Ldeclined:
    lea rax, [rbx + {taken}]
2:  mov [rbp + {gs_base}], rax
    rdfsbase rax
    mov [rbp + {fs_base}], rax
    mov rax, [rip + {runtime_fs}]
    wrfsbase rax
    mov rax, [rip + {features}]
    xor edx, edx
    xsave64 [rbp + {xsave}]
    ldmxcsr [rip + {default_mxcsr}]
    mov rdi, rbx
    test al, 4
    jz spin_leave
    vzeroupper
    jmp spin_leave

.purgem routine
.purgem set_rights
