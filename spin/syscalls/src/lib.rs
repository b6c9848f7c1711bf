//! What each x86-64 system call names, reads and writes.
